"""Queries: views, group-by keys and filters. This package does no I/O."""
