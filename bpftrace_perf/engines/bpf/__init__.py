"""The engine that aggregates samples in the kernel. Its C source is in bpf/."""
