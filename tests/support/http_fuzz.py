"""Random inference requests: sound ones with their arrays, and damage to do to them."""

import json

import numpy as np

from asyncnnfw._tensors.dtypes import DATATYPES
from support.serving import tensor

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 0.5, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400, 1e39),
    *(float("nan"), float("inf"), "", "x", "BYTES", "BF16", "\0", "\ud800", '"data":[1]'),
    *([], {}, [[]], [0], [1, [2]], [2**62, 2**62], [0, 2**62], [None], ["a"], {"data": [1]}),
]
JSON_SCRAPS = [
    *b'[ ] { } , : " \\ - . e 0 [] ]] [[ ,, null true NaN -Infinity 1e999 -0 01 "data":['.split(),
    *(b" ", b"\0", b"\xff", b"\r\n", b" " * 2000, b"[" * 5000, b"9" * 5000, b"\\ud800"),
]
HTTP_SCRAPS = [
    *b"% %00 %2F %ff %0d%0a / // ? # : [ ] @ .. * - 0 /ready /stats /config /versions/".split(),
    *(b" ", b"\t", b"\r", b"\n", b"\r\n", b"\r\n\r\n", b"\0", b"\xff", b"0" * 5000, b"9" * 20),
]
HEADERS = {
    "Content-Encoding": ["gzip", "deflate", "identity", "GZIP", "gzip, gzip", "", "é"],
    "Inference-Header-Content-Length": ["0", "1", "-1", " 7 ", "", "²", "9" * 30, "0" * 5000],
    "Transfer-Encoding": ["chunked", "gzip", "gzip, chunked", ""],
    "Connection": ["close", "upgrade", "keep-alive, upgrade"],
    "Upgrade": ["h2c", "websocket", ""],
    "Expect": ["100-continue", "other"],
    "Host": ["", "[", "a:b", "é", "a/b?c"],
    "Accept": ["application/openmetrics-text; version=x", "text/plain; escaping=", ";;=", "é"],
}


def random_array(random, datatype):
    shape = [random.choice([0, 1, 1, 2, 3, 5]) for _ in range(random.randint(0, 3))]
    size, dtype = int(np.prod(shape)), DATATYPES[datatype]
    if dtype.kind == "b" or random.random() < 0.3:
        return np.array([random.randint(0, 1) for _ in range(size)], dtype).reshape(shape)
    return np.frombuffer(random.randbytes(size * dtype.itemsize), dtype).reshape(shape)


def sound_request(random, names, datatype=None):
    """The message, the binary data that follows it, and the arrays that both stand for."""
    datatypes = [*DATATYPES, "FP32", "FP32", "FP32", "FP64", "INT32", "INT64"]
    arrays = {name: random_array(random, datatype or random.choice(datatypes)) for name in names}
    inputs, binary = [], b""
    for name, array in arrays.items():
        fields = tensor(name, array)
        if (form := random.random()) < 0.3:
            del fields["data"]
            fields["parameters"] = {"binary_data_size": array.nbytes}
            binary += array.tobytes()
        elif form < 0.5 and array.ndim and array.size:
            fields["data"] = array.tolist()
        inputs.append(dict(random.sample(list(fields.items()), len(fields))))
    extras = {
        "id": '"data":[1]é',
        "parameters": {"binary_data_output": True, "priority": 2, "sequence_id": 0, "data": [1]},
        "outputs": [{"name": "y", "parameters": {"binary_data": False}}],
    }
    message = {"inputs": inputs} | dict(random.sample(list(extras.items()), random.randint(0, 3)))
    return message, binary, arrays


def as_json(random, message):
    styles = [{}, {"separators": (",", ":")}, {"indent": 1}, {"separators": (" , ", " : ")}]
    return json.dumps(message, **random.choice(styles)).encode()


def with_an_odd_value(random, value):
    if not (value and isinstance(value, dict | list)) or random.random() < 0.15:
        return random.choice(ODD_VALUES)
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed = value.copy()
    changed[key] = with_an_odd_value(random, value[key])
    return changed


def damaged(random, data, scraps):
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        start, other = random.randint(0, len(data)), random.randint(0, len(data))
        put = random.choice([b"", *random.choices(scraps, k=3), data[other : other + 12]])
        data = data[:start] + put + data[start + random.choice([0, 0, 1, 1, 2, 9]) :]
    return data


def unsound_json(random, message):
    if random.random() < 0.4:
        return as_json(random, with_an_odd_value(random, message))
    return damaged(random, as_json(random, message), JSON_SCRAPS)
