"""Reading a model file, and what its graph tells."""
