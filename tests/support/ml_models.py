"""Small ONNX models with text and maps, shaped as scikit-learn's exporter writes them."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from support import onnx_models
from support.onnx_models import node

CITIES = ["Köln", "Oslo", "Rome"]


def ml_node(op, inputs, outputs, **attributes):
    return node(op, inputs, outputs, domain="ai.onnx.ml", **attributes)


def build(*parts, domains=("ai.onnx.ml",), opset=20):
    """As `onnx_models.build`, with these domains too."""
    model = onnx.load_from_string(onnx_models.build(*parts, opset=opset))
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in domains)
    return model.SerializeToString()


def shout(shape=("n", 2)):
    """y = x + "!", for text."""
    text = (str, shape)
    mark = np.array("!", object)
    return build([node("StringConcat", "x mark", "y")], {"x": text}, {"y": text}, {"mark": mark})


def maps(name, key):
    values = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    one = helper.make_map_type_proto(
        TensorProto.STRING if key is str else TensorProto.INT64, values
    )
    return helper.make_value_info(name, helper.make_sequence_type_proto(one))


def classifier(labels=("yes", "no", "maybe")):
    """From text `city` (n, 1) and `age` (n, 1) to `label` and `scores`. An unknown city fails."""
    kind = type(labels[0])
    zipped = {"classlabels_strings" if kind is str else "classlabels_int64s": labels}
    linear = {"classlabels_strings" if kind is str else "classlabels_ints": labels}
    weights = np.random.default_rng(0).normal(size=4 * len(labels)).tolist()
    linear |= {"coefficients": weights, "intercepts": [0.0] * len(labels)}
    nodes = [
        ml_node("OneHotEncoder", "city", "hot", cats_strings=CITIES, zeros=0),
        node("Reshape", "hot shape", "flat"),
        node("Concat", "flat age", "features", axis=1),
        ml_node("LinearClassifier", "features", "label p", post_transform="SOFTMAX", **linear),
        ml_node("ZipMap", "p", "scores", **zipped),
    ]
    inputs = {"city": (str, ["n", 1]), "age": ["n", 1]}
    outputs = {"label": (str if kind is str else np.int64, ["n"]), "scores": maps("scores", kind)}
    return build(nodes, inputs, outputs, {"shape": [-1, 3]})


def people(count):
    """Requests for `classifier`, of one row or two."""
    random = np.random.default_rng(0)
    return [
        {
            "city": random.choice(CITIES, (1 + i % 2, 1)).astype(object),
            "age": random.normal(size=(1 + i % 2, 1)).astype(np.float32),
        }
        for i in range(count)
    ]


def assert_same(outputs, expected):
    """`expected` is what ONNX Runtime's own binding returns."""
    for got, wanted in zip(outputs, expected, strict=True):
        if isinstance(wanted, list):
            assert (got.dtype, got.shape) == (object, (len(wanted),))
            for row, wanted_row in zip(got, wanted, strict=True):
                assert row.keys() == wanted_row.keys()
                np.testing.assert_allclose(
                    [row[k] for k in wanted_row], [*wanted_row.values()], atol=1e-5
                )
        elif wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, atol=1e-5)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)
