"""The records that the kernel writes to a perf ring."""
