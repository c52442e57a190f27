"""Search spaces: values, legality and defaults. Standard library only."""
