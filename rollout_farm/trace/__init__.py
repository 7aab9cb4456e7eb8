"""Messages, the graph that holds them, and its branches. Data only."""
