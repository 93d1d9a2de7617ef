"""Several sequences through a model at once: packed, padded or paged."""
