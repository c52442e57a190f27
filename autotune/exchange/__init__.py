"""Configs in and out: literals, submissions and aiter files."""
