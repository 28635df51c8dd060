"""Unwind tables, LBR call stacks and deferred callchains."""
