"""How often the 95% intervals hold the exact gradient, and how wide they are."""
