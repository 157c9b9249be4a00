"""The queue on Redis Streams. Every step that must be atomic is an operation in `lua/`."""
