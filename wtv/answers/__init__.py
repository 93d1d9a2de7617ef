"""An answer and its outcome, the answers file, and other tools' layouts."""
