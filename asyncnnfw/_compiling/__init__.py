"""Writing a model in another form: quantized, or compiled for an accelerator."""
