"""Changes to our private copy of a model.

Each rewrite is a function from one ModelSource to another, and leaves the first as it was. The new
one shares the weight files, and carries whatever else is known about it: its `interface` for
callers, and its `settings` for the engine. A rewrite that has nothing to do keeps the same `blob`.

    accelerating  operators that ONNX Runtime's accelerators lack
    adapting      hidden state, maps, `outputs=` and `input_shapes=`
    guarding      indices that an engine does not check
    lifting       a model that is fixed at one row
"""
