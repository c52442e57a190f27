"""Tasks and their variants. Describing one needs only the standard library."""
