"""Where arithmetic runs: the device, and numpy or torch for small arrays."""
