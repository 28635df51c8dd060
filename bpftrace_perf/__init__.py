"""A Linux profiler that aggregates rich CPU samples in the kernel."""

__version__ = "0.1.0"
