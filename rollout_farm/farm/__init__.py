"""The actors, the scheduler and the driver. The only package that imports Ray."""
