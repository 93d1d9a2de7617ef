"""`wtv concepts` and `wtv steer`."""
