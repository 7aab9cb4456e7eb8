"""One attempt at one task, from opening its sandbox to its score. Start at `attempt.py`."""
