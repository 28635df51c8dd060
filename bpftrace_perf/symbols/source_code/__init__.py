"""Source lines, inlined calls, struct fields and instructions, which need the `source` extra."""
