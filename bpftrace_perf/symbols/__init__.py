"""Symbolization: resolves (pid, time, address) to a name."""
