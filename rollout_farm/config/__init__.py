"""A run's configuration. Each section's model lives beside the code that it sets up; this package joins them."""
