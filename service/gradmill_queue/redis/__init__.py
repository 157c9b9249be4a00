"""The queue on Redis Streams, and its records. Every atomic step is an operation in `lua/`."""
