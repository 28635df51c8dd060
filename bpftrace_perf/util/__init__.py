"""Generic code that does not depend on perf events."""
