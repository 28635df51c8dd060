"""The `c2c` view: cache line contention."""
