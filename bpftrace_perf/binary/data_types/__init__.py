"""Infers the type and member that an instruction accesses, from variable locations and data flow."""
