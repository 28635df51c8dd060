"""What to profile, and the launched workload."""
