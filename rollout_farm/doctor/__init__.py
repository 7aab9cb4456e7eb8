"""Rehearses a launch on the real cluster, and says what would stop it."""
