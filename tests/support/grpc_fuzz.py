"""Random requests for the models of test_grpc.py: valid ones, with a few parts made wrong."""

import math

from tritonclient.grpc import service_pb2

from asyncnnfw._models.encoding import field

INPUTS = {"digits": ("pixels", "FP32", 64), "sum": ("b", "FP32", 1), "any": ("x", "BYTES", 2)}
DATATYPES = [
    "BOOL",
    "INT8",
    "UINT16",
    "INT32",
    "INT64",
    "UINT64",
    "FP16",
    "BF16",
    "FP32",
    "FP64",
    "BYTES",
    "fp32",
]
SIZES = [0, 1, 2, 64, -1, 2**14, 2**31, 2**62, 2**63 - 1, -(2**63)]
TEXTS = ["", "x", "y", "a", "1", "probabilities", "é\0\r\n%", "😀" * 2000]
KEYS = ["priority", "timeout", "sequence_id", "sequence_start", "sequence_end", "classification"]
VALUES = {
    "bool_param": [True, False],
    "int64_param": SIZES,
    "uint64_param": [1, 2**64 - 1],
    "double_param": [0.0, 1.5, math.nan, math.inf],
    "string_param": TEXTS,
}
CONTENTS = {
    "bool_contents": [True, False],
    "int_contents": [0, -129, 2**31 - 1],
    "int64_contents": SIZES,
    "uint_contents": [0, 2**32 - 1],
    "uint64_contents": [0, 2**64 - 1],
    "fp32_contents": [0.5, math.nan, math.inf],
    "fp64_contents": [0.5, 1e308, math.nan],
    "bytes_contents": [b"", b"\xff\0"],
}


def request(source):
    def seldom(usual, others):
        return source.choice(others) if source.random() < 0.1 else usual

    def parameters(most):
        kinds = source.choices([*VALUES], k=source.randint(0, most))
        return {source.choice(KEYS): {kind: source.choice(VALUES[kind])} for kind in kinds}

    model = source.choice([*INPUTS])
    name, datatype, width = INPUTS[model]
    shape = [seldom(size, SIZES) for size in (source.randint(0, 3), width)]
    shape = seldom(shape, [[], shape[:1], [*shape, 1], [0, *shape], shape * 16, shape * 20])
    count = min(abs(math.prod(shape)), 500)
    tensor = {"name": seldom(name, TEXTS), "datatype": seldom(datatype, DATATYPES), "shape": shape}
    raw = [bytes(count * seldom(4, [1, 2, 8]))]
    if source.random() < 0.4:
        key = seldom(f"{datatype.lower()}_contents", [*CONTENTS])
        tensor["contents"], raw = {key: source.choices(CONTENTS[key], k=count)}, seldom([], [raw])
    step = {"sequence_id": {"int64_param": 900}, "sequence_start": {"bool_param": True}}
    return service_pb2.ModelInferRequest(
        model_name=seldom(model, TEXTS),
        model_version=seldom("", TEXTS),
        id=seldom("", TEXTS),
        parameters=(step if model == "sum" else {}) | parameters(2),
        inputs=[tensor] * seldom(1, [0, 2]),
        outputs=seldom([], [[{"name": source.choice(TEXTS), "parameters": parameters(1)}] * 2]),
        raw_input_contents=raw,
    ).SerializeToString(deterministic=True)


def mutated(source, message):
    """Half are left whole. A few get so much raw data that the server weighs them first."""
    data = bytearray(message)
    for _ in range(source.choice([0, 0, 0, 1, 2, 3])):
        at = source.randrange(min(len(data), 100) + 1)
        data[at : at + source.randint(0, 2)] = source.randbytes(source.randint(0, 2))
    return bytes(data) + (b"".join(field(7, [bytes(2**20)])) if source.random() < 0.02 else b"")
