"""Random ONNX graphs over masked sequences. Some ignore their padding, and some nearly do."""

import numpy as np

from support.onnx_models import build, node

LOWEST = np.finfo(np.float32).min
INPUTS = {
    "x": ["n", "t", 4],
    "ids": (np.int64, ["n", "t"]),
    "attention_mask": (np.int64, ["n", "t"]),
}


class RandomMasked:
    """Each step takes and gives a tensor of shape (n, t, 4), and the last may pool it."""

    def __init__(self, seed):
        self.random, self.nodes, self.constants = np.random.default_rng(seed), [], {}
        flat = self.op("Cast", "attention_mask", to=1)
        self.keys, self.mask = self.op("Unsqueeze", flat, [1]), self.op("Unsqueeze", flat, [2])
        self.length = self.op("Gather", self.op("Shape", "ids"), 1)
        self.places = self.op("Range", 0, self.length, 1)
        made = ["x", self.op("Gather", self.weights(9, 4), "ids")]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        h = self.pick(*made)
        for _ in range(self.random.integers(1, 5)):
            self.other = self.pick(*made)
            made.append(h := self.pick(*steps)(h))
        pooled = self.chance(0.6)
        self.nodes.append(node("Identity", self.pool(h) if pooled else h, "y"))
        outputs = {"y": ["n", 1, 4] if pooled else ["n", "t", 4]}
        self.model = build(self.nodes, INPUTS, outputs, self.constants, opset=18)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, share):
        return self.random.random() < share

    def weights(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def op(self, kind, *operands, **attributes):
        names = []
        for each in operands:
            names.append(each if isinstance(each, str) else f"c{len(self.constants)}")
            if not isinstance(each, str):
                self.constants[names[-1]] = np.float32(each) if type(each) is float else each
        self.nodes.append(node(kind, " ".join(names), name := f"v{len(self.nodes)}", **attributes))
        return name

    def masked(self, h, mask, usual):
        """Puts the value that is usual for what follows in the masked places, or another."""
        value = self.pick(usual, usual, usual, 0.0, 1.0, -1e4, -1e9, -np.inf, float(LOWEST))
        form = self.pick("where", "where", "arithmetic", "arithmetic", "inverted", "ids", "none")
        if form == "arithmetic" and value == 0:
            return self.op("Mul", h, mask)
        if form == "arithmetic":
            return self.op("Add", h, self.op("Mul", self.op("Sub", 1.0, mask), value))
        hidden = self.op("Greater" if form == "inverted" else "Less", mask, 0.5)
        if form == "ids":  # This may hide the first place too.
            axes = [1] if mask == self.keys else [2]
            hidden = self.op("Or", hidden, self.op("Unsqueeze", self.op("Equal", "ids", 5), axes))
        return h if form == "none" else self.op("Where", hidden, value, h)

    def step_unary(self, h):
        kinds = "Abs Cos Erf Exp Floor Log Neg Reciprocal Relu Sigmoid Sign Softplus Sqrt Tanh"
        return self.op(self.pick(*kinds.split()), h)

    def step_binary(self, h):
        other = self.pick(self.other, self.mask, self.mask, self.weights(4), 0.0, 2.0)
        kind = self.pick("Add", "Div", "Max", "Min", "Mul", "Mul", "Pow", "Sub")
        return self.op(kind, *self.pick((h, other), (other, h)))

    def step_mask(self, h):
        return self.masked(h, self.mask, 0.0)

    def step_dense(self, h):
        if self.chance(0.5):
            return self.op("MatMul", h, self.weights(4, 4))
        flat = self.op("Gemm", self.op("Reshape", h, [-1, 4]), self.weights(4, 4))
        return self.op("Reshape", flat, self.op("Shape", h))

    def step_normalize(self, h):
        epsilon, axis = self.pick(1e-5, 1e-5, 0.0), self.pick(-1, -1, -1, 1)
        if self.chance(0.3):
            return self.op("Div", h, self.op("ReduceL2", h, [axis]))
        return self.op("LayerNormalization", h, self.weights(4), epsilon=epsilon, axis=axis)

    def step_quantize(self, h):
        scale, zero = self.pick(0.05, 1.0), np.uint8(self.pick(0, 128))
        return self.op("DequantizeLinear", self.op("QuantizeLinear", h, scale, zero), scale, zero)

    def step_attend(self, h):
        scores = self.op("Einsum", h, self.other, equation="nqd,nkd->nqk")
        scores = self.op("Tanh", scores) if self.chance(0.3) else scores
        if self.chance(0.3):
            queries = self.op("Unsqueeze", self.places, [1])
            hidden = self.op(self.pick("Greater", "Less", "GreaterOrEqual"), self.places, queries)
            scores = self.op("Where", hidden, self.pick(-np.inf, float(LOWEST)), scores)
        if self.chance(0.15):
            ones = self.op("Expand", self.pick(-np.inf, float(LOWEST)), self.op("Shape", scores))
            upper = self.op("Trilu", ones, self.pick(-1, 0, 1, 2), upper=self.pick(0, 1, 1))
            scores = self.op("Add", scores, upper)
        mask = self.pick(*[self.keys] * 4, self.mask, self.op("Mul", self.keys, self.mask))
        scores = self.masked(scores, mask, float(LOWEST))
        return self.op("MatMul", self.op("Softmax", scores, axis=self.pick(2, 2, 2, 1)), h)

    step_attend_again = step_attend

    def step_position(self, h):
        places, last = self.places, self.op("Sub", self.length, 1)
        number = self.pick(
            places,
            places,
            self.op("Sub", last, places),
            self.op("Mod", places, 2),
            self.op("Add", places, self.op("ReduceMax", places)),
            self.op("Mul", places, self.op("Cast", self.op("Greater", self.length, 5), to=7)),
        )
        if self.chance(0.3):
            end = self.op("Unsqueeze", self.length, [0])
            return self.op("Add", h, self.op("Slice", self.weights(7, 4), [0], end))
        return self.op("Add", h, self.op("Unsqueeze", self.op("Cast", number, to=1), [1]))

    def step_along(self, h):
        form = self.pick("sum", "sum", "reverse", "shift", "own", "context")
        if form == "sum":
            return self.op("CumSum", h, 1, reverse=self.pick(0, 1), exclusive=self.pick(0, 1))
        if form == "reverse":
            return self.op("Slice", h, [-1], [-(2**31)], [1], [-1])
        if form == "shift":
            return self.op("Gather", h, self.op("Sub", self.places, 1), axis=1)
        if form == "own":
            return self.op("Gather", h, self.places, axis=1)
        return self.op("Add", h, self.pool(h))

    def pool(self, h):
        form = self.pick("Sum", "Sum", "Max", "Min", "Mean", "L2", "LogSumExp", "place", "arg")
        if form == "place":
            at = self.pick(0, 0, 2, -1)
            if self.chance(0.5):
                return self.op("Slice", h, [at], [at + 1 or 2**31], [1])
            return self.op("Gather", h, [at], axis=1)
        usual = {"Max": -np.inf, "LogSumExp": -np.inf, "arg": float(LOWEST), "Min": np.inf}
        h = self.masked(h, self.mask, usual.get(form, 0.0))
        if form == "arg":
            found = self.op("ArgMax", h, axis=1, select_last_index=self.pick(0, 1))
            return self.op("Cast", found, to=1)
        pooled = self.op(f"Reduce{form}", h, [1])
        counts = self.op("ReduceSum", self.mask, [1]), self.op("Cast", self.length, to=1), 1.0
        return self.op("Div", pooled, self.pick(counts[0], *counts))
