"""Timing configs: one trial inside a worker, and the spreading of trials over devices."""
