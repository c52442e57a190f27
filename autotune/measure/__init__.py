"""Compiling, checking and timing configs in replaceable processes."""
