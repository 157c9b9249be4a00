"""`auto`: the least error for each reward evaluation, without bias."""
