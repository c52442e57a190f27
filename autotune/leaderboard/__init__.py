"""Tuning submissions to the GPU MODE leaderboards, and reading their results. No other package knows a board."""
