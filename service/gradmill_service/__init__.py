"""The HTTP API: it admits a request, validates it, queues it and writes the reply."""
