"""Files to one problem table, and the problem generator."""
