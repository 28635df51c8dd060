"""Python functions and lines, from the frames that the BPF program reads."""
