"""`rollout-farm try`: one rollout in the user's own process, printed as it goes. Start at `rollout.py`."""
