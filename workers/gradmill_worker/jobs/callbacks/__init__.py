"""Getting rewards from a caller's HTTP server."""
