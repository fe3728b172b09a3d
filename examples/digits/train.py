"""Train the demo's digit classifier, and write it and held_out.npz beside this file.

Needs onnx, and scikit-learn, which ships the data set. README.md gives its source and licence.
"""

from pathlib import Path

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).parent


def to_tflite(network: MLPClassifier) -> bytes:
    """The network as a TFLite file: dense layers with ReLU between them, then a softmax."""
    tensors: list[schema.TensorT] = []
    buffers = [schema.BufferT()]  # The format reserves buffer 0 for tensors with no data.

    def tensor(name: str, shape: tuple[int, ...], buffer: int = 0) -> int:
        tensors.append(schema.TensorT(name=name, shape=list(shape), buffer=buffer))
        return len(tensors) - 1

    def constant(name: str, values: NDArray[np.floating]) -> int:
        buffers.append(schema.BufferT(data=np.frombuffer(values.astype("<f4").tobytes(), "u1")))
        return tensor(name, values.shape, len(buffers) - 1)

    kinds = [schema.BuiltinOperator.FULLY_CONNECTED, schema.BuiltinOperator.SOFTMAX]
    operators = []
    pixels = latest = tensor("pixels", (1, network.n_features_in_))
    for i, (weights, bias) in enumerate(zip(network.coefs_, network.intercepts_, strict=True)):
        inputs = [latest, constant(f"weights{i}", weights.T), constant(f"bias{i}", bias)]
        latest = tensor(f"dense{i}", (1, len(bias)))
        options = schema.FullyConnectedOptionsT()
        if i < len(network.coefs_) - 1:
            options.fusedActivationFunction = schema.ActivationFunctionType.RELU
        operators.append(
            schema.OperatorT(
                opcodeIndex=0,
                inputs=inputs,
                outputs=[latest],
                builtinOptionsType=schema.BuiltinOptions.FullyConnectedOptions,
                builtinOptions=options,
            )
        )
    probabilities = tensor("probabilities", (1, network.n_outputs_))
    operators.append(
        schema.OperatorT(
            opcodeIndex=1,
            inputs=[latest],
            outputs=[probabilities],
            builtinOptionsType=schema.BuiltinOptions.SoftmaxOptions,
            builtinOptions=schema.SoftmaxOptionsT(beta=1.0),
        )
    )

    graph = schema.SubGraphT(
        tensors=tensors, inputs=[pixels], outputs=[probabilities], operators=operators
    )
    codes = [schema.OperatorCodeT(deprecatedBuiltinCode=kind, builtinCode=kind) for kind in kinds]
    model = schema.ModelT(version=3, operatorCodes=codes, subgraphs=[graph], buffers=buffers)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def to_onnx(network: MLPClassifier) -> bytes:
    """The same network as an ONNX file, which takes any number of rows."""
    nodes, constants, latest = [], [], "pixels"
    for i, (weights, bias) in enumerate(zip(network.coefs_, network.intercepts_, strict=True)):
        for name, values in (f"weights{i}", weights), (f"bias{i}", bias):
            constants.append(numpy_helper.from_array(values.astype(np.float32), name))
        nodes.append(helper.make_node("Gemm", [latest, f"weights{i}", f"bias{i}"], [f"dense{i}"]))
        is_last = i == len(network.coefs_) - 1
        kind, latest = ("Softmax", "probabilities") if is_last else ("Relu", f"relu{i}")
        nodes.append(helper.make_node(kind, [f"dense{i}"], [latest]))

    def rows_of(name: str, width: int) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", width])]

    inputs, outputs = rows_of("pixels", network.n_features_in_), rows_of(latest, network.n_outputs_)
    graph = helper.make_graph(nodes, "digits", inputs, outputs, constants)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return bytes(model.SerializeToString())


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    train_images, images, train_labels, labels = train_test_split(
        (pixels / 16).astype(np.float32), digits, test_size=0.2, stratify=digits, random_state=0
    )
    network = MLPClassifier([64, 32], alpha=0.01, max_iter=1000, random_state=0)
    network.fit(train_images, train_labels)
    (HERE / "digits.tflite").write_bytes(to_tflite(network))
    (HERE / "digits.onnx").write_bytes(to_onnx(network))
    np.savez_compressed(HERE / "held_out.npz", images=images, labels=labels)
    print(f"accuracy on {len(labels)} held-out images: {network.score(images, labels):.1%}")


if __name__ == "__main__":
    main()
