"""The programs that drive the model."""
