"""Search in a study: which rows to evaluate next, and which row is best."""
