"""Choosing which config to try next. A search proposes configs and is told their results; it never measures."""
