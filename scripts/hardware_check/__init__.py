"""Runs programs whose behaviour is known under perf and under bpftrace-perf, and compares the two."""
