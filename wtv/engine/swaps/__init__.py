"""Run a model with some of the weights of the checkpoint that it was trained from."""
