"""Tables in and out, atomic files, the lock, the journal and a run's identity."""
