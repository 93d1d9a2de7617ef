"""What lens, trace, patch and steer share to force an answer out of a model."""
