"""The worker: takes jobs from the queue, and drives the engine and the callbacks."""
