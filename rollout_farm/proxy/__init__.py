"""The server between harness and engine, which records every call."""
