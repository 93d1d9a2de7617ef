"""Moments, spectra and randomized SVD, over NumPy and CuPy."""
