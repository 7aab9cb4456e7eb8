"""`rollout-farm fork`: new endings for stored rollouts."""
