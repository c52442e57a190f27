"""All that knows Triton's insides, so that a new Triton touches only this folder. Importing it does not load Triton."""
