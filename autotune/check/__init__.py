"""Whether a config is right: its outputs, its writes to arguments, and its writes outside them."""
