"""Programs that run in a process of their own. Each import here is paid for on every command, so they have few."""
