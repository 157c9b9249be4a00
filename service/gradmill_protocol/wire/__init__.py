"""What crosses the network: encodings, tensors, replies, errors and limits."""
