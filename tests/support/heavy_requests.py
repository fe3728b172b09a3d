"""Requests that are costly to read or to answer, for the tests and the benchmark of limits."""

import gzip
import json
import struct

import numpy as np

from support import ml_models, onnx_models
from support.onnx_models import node
from support.raw_http import head, post

MB = 10**6


def pooling(width=16):
    """The mean of an embedding of each row's ids."""
    nodes = [node("Gather", "table x", "e"), node("ReduceMean", "e", "y", axes=[1], keepdims=0)]
    table = {"table": np.ones((8, width), np.float32)}
    return onnx_models.build(nodes, {"x": (np.int64, ["n", "length"])}, {"y": ["n", width]}, table)


def scores(labels=2):
    """A map for each row."""
    zipped = ml_models.ml_node("ZipMap", "x", "y", classlabels_int64s=range(labels))
    return ml_models.build([zipped], {"x": ["n", labels]}, {"y": ml_models.maps("y", int)})


def message(datatype, shape, data, name="x"):
    """`data` is JSON."""
    fields = json.dumps({"name": name, "datatype": datatype, "shape": shape}).encode()
    return b'{"inputs": [%b, "data": %b}]}' % (fields[:-1], data)


def repeated(element, count):
    return b"[%b%b]" % ((element + b",") * (count - 1), element)


def binary(model, datatype, shape, data, **parameters):
    fields = {"name": "x", "datatype": datatype, "shape": shape}
    fields["parameters"] = {"binary_data_size": len(data)}
    return post(model, {"inputs": [fields], "parameters": parameters}, data)


# Each has the one input "x". Beside it is a small request that it answers.
MODELS = {
    "column": (lambda: onnx_models.identity(shape=("n", 1)), message("FP32", [1, 1], b"[1]")),
    "wide": (
        lambda: onnx_models.identity(shape=("n", 640)),
        message("FP32", [1, 640], repeated(b"1", 640)),
    ),
    "pooling": (pooling, message("INT64", [1, 1], b"[1]")),
    "text": (onnx_models.string_input, message("BYTES", [1], b'["a"]')),
    "scores": (scores, message("FP32", [1, 2], b"[0, 1]")),
}


def gzipped_rows(rows=10_000_000):
    body = gzip.compress(message("FP32", [rows, 1], repeated(b"[0]", rows)))
    return post("column", body, headers={"Content-Encoding": "gzip"})


def empty_rows(shape=(1048576, 0)):
    return post("pooling", message("INT64", shape, b"[]"))


def long_header():
    return head("column", {"Cookie": "a" * 100 * MB})


def long_name():
    return post("column", message("FP32", [1, 1], b"[1]", name="a" * 20 * MB))


def many_inputs(data=b'"data": [1]'):
    one = b'{"name": "x%d", "datatype": "FP32", "shape": [1, 1], ' + data + b"}"
    return post("column", b'{"inputs": [%b]}' % b",".join(one % i for i in range(300_000)))


def ordinary_json(rows=3900):
    row = json.dumps(np.random.default_rng(0).random(640, np.float32).tolist())[1:-1].encode()
    return post("wide", message("FP32", [rows, 640], repeated(row, rows)))


def ordinary_binary(rows=25_000):
    return binary("wide", "FP32", [rows, 640], bytes(rows * 640 * 4), binary_data_output=True)


def many_strings(count=2**18):
    return post("text", message("BYTES", [count], repeated(json.dumps("é" * 40).encode(), count)))


def long_string(size=2**24):
    """Each of its bytes takes six in the reply."""
    return binary("text", "BYTES", [1], struct.pack("<I", size) + b"\xff" * size)


def many_maps(rows=2**17):
    return binary("scores", "FP32", [rows, 2], bytes(rows * 8))


def tiny_chunks(size=MB):
    chunks = b"1\r\n \r\n" * size + b"%x\r\n%b\r\n" % (len(body := MODELS["column"][1]), body)
    return head("column", {"Transfer-Encoding": "chunked"}) + chunks + b"0\r\n\r\n"
