"""Prompts, their tokens, and the markers around reasoning."""
