"""Arrays in, numbers out, no I/O."""
