"""perf_event.h and the PMUs' encodings as data, with no I/O."""
