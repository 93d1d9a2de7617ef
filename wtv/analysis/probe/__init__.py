"""`wtv probe`. Start at `command.py`."""
