"""Which backend runs each layer, and in which partition."""
