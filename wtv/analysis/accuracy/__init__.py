"""`wtv accuracy`. Start at `command.py`."""
