"""What people read: the web UI, top, why and the summary of a run."""
