"""Linux's unmodified Intel and AMD PMU drivers, running on a register model. See docs/development/lab.md."""
