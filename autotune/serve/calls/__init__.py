"""Functions that get their config from a lookup: reaching them in a program, and giving them their winners."""
