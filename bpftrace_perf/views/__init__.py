"""What each view computes from a report."""
