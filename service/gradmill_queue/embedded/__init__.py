"""The queue and the record store of a server that runs its own worker, without Redis."""
