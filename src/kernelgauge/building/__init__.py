"""Solution in, callable out: a builder per language, the cache, and the calling styles."""
