"""Rewards for one rollout, and advantages for a group."""
