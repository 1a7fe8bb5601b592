"""Faster ways to the same gradients. Each has a test against the plain way."""
