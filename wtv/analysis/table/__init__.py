"""`wtv table`. Start at `command.py`."""
