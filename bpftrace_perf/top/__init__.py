"""The views, live."""
