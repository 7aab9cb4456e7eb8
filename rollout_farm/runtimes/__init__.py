"""Where commands run. One live instance of a runtime is a sandbox."""
