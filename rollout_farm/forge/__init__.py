"""Makes tasks. Each step is a few ordinary runs, whose results it writes to a folder."""
