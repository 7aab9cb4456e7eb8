"""Whether a command may go on with a stored run, or sets it aside."""
