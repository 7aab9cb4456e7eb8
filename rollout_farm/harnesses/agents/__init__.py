"""Harnesses that run someone else's program, unmodified, inside the sandbox."""
