"""The actors, the scheduler and the driver. All that needs Ray is in `ray/`."""
