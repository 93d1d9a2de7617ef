"""Tables and arrays to matplotlib figures."""
