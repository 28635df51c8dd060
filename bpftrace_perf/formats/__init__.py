"""Reading and writing reports."""
