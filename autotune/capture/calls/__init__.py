"""Tuning a function whole, by calling it again with other answers from its lookup."""
