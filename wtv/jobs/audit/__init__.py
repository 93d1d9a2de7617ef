"""Whether a model has seen a text: its scores, and their exposure."""
