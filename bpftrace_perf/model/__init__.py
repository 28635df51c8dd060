"""Aggregates, reports and how they are merged."""
