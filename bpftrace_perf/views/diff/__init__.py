"""The comparison of two sets of reports."""
