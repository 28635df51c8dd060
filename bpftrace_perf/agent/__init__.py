"""The continuous profiler: its budget, history, metrics and HTTP server."""
