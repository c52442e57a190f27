"""Leaderboard submissions: their tables of configs read, tuned in place and written."""
