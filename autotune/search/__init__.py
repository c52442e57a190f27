"""What to try next. A search proposes and is told; it never measures."""
