"""Element types, tensors and their descriptions, and reading a request into arrays."""
