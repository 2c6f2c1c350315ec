"""The lasting report of each job: how it is recorded, stored, bounded and found again."""
