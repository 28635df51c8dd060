"""Parsers for the tables that the Go linker writes for the runtime."""
