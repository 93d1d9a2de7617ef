"""Dumps and labels to tables."""
