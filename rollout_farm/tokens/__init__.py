"""Messages to and from token ids, by the model's own chat template."""
