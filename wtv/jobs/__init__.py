"""Whole jobs that run a model: they join problems, the engine and the store."""
