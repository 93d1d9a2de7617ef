"""One handle for a model, whether it is local or at a server. Start at `base.py`."""
