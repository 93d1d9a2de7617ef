"""`wtv diff`: what training changed in a model, and where."""
