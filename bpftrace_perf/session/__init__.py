"""Planning and running a profile."""
