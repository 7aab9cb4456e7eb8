"""The executor of every run. Only `connect.py` imports Ray."""
