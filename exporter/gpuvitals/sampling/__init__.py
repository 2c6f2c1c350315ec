"""The snapshot, the thread that takes it, and their wiring."""
