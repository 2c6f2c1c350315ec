"""Small helpers that know nothing of GPUs or jobs."""
