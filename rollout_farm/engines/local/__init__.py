"""The embedded engine: transformers behind vLLM's routes, in a process of its own."""
