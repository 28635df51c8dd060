"""DWARF readers, which run in a worker process."""
