"""Validated work, and the versioned format in which it is stored."""
