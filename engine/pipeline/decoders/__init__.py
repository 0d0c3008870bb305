"""The build of a decoder. Its budget is a divergence, and its samples are texts that it may write itself."""
