"""Finds the file behind a live or recorded mapping, and its debug file."""
