"""Runs inside vLLM, which may belong to another environment. This folder is put on its PYTHONPATH."""
