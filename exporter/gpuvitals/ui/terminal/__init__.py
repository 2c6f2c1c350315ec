"""The terminal view of a JSON snapshot, for `gpuvitals top`."""
