"""The dense network that both model builders write, in NumPy."""

import numpy as np


def dense_layers(width, depth, seed):
    """Each layer's (weights, bias); weights are (out, in)."""
    random = np.random.default_rng(seed)
    for _ in range(depth):
        weights = random.random((width, width), np.float32) - 0.5
        yield weights * (24 / width) ** 0.5, random.random(width, np.float32) - 0.5


def dense_reference(x, depth=2, *, seed=0):
    """What `dense(x.shape[-1], depth, seed=seed)` computes: ReLU between layers."""
    for layer, (weights, bias) in enumerate(dense_layers(x.shape[-1], depth, seed)):
        x = (np.maximum(x, 0) if layer else x) @ weights.T + bias
    return x
