"""`wtv-extract`. Start at `command.py`."""
