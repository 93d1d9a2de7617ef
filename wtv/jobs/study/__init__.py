"""`wtv study`. Start at `command.py`."""
