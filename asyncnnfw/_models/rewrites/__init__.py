"""Changes to our private copy of a model."""
