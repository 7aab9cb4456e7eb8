"""What `docker` and `bubblewrap` share about images: where they come from, and how long they stay on a node."""
