"""The queue on Redis Streams, and its records. Every atomic change is an operation in `lua/`."""
