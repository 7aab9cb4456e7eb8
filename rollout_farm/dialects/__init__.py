"""The wire formats of model APIs, each to and from the same messages."""
