"""The commands that run no agent, and give the driver groups whose rollouts have run already."""
