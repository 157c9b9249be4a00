"""Error per reward evaluation, and evaluations per training run: `python -m benchmarks.error`."""
