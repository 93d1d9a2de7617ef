"""A checkpoint, its loaded weights, its blocks and its head."""
