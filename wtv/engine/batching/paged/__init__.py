"""Continuous batching on an unchanged transformers model, over a cache in pages."""
