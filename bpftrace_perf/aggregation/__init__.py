"""The numpy counterpart of the BPF aggregation, and key resolution."""
