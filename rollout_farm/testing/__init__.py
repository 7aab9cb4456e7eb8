"""Stand-ins for models, for steering an agent in tests."""
