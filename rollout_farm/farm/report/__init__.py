"""What a run tells its user: the summary, its status, metrics and logs."""
