"""Studies: what is stored of them, and what that adds up to."""
