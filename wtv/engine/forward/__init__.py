"""Forward passes over many rows: the scheduler, and the packed and padded paths."""
