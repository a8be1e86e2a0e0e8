"""Rate limits, as model middleware."""
