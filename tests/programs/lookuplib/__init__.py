"""A library whose functions look their configs up."""
