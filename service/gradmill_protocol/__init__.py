"""What the SDK, the API and the workers agree on: wire models, the catalog, codecs and errors."""
