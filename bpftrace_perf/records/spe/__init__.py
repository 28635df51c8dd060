"""Arm Statistical Profiling Extension (SPE) traces: packets, clocks and task attribution."""
