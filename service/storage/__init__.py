"""What outlives the process: the store of uploads, and the cache of what was built from them."""
