"""Sources of samples. Each yields the same Aggregate for the same samples."""
