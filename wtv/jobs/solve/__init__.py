"""`wtv solve`. Start at `command.py`."""
