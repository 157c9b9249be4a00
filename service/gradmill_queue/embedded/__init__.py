"""The queue of a server that runs its own worker, without Redis."""
