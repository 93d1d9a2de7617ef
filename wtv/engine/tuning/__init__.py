"""Changes to a loaded model that make it faster. Each is undone on leaving its context."""
