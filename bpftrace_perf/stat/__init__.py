"""Counting: metrics, and the groups of counters that they need."""
