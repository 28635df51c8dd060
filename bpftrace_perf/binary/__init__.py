"""File formats, with no process state."""
