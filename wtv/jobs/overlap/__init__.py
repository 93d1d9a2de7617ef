"""`wtv overlap`: a benchmark's problems in training data."""
