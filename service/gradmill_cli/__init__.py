"""The `gradmill` command: the one place that wires the API, the queue and a worker together."""
