"""For each operator, where the rows go.

`onnx`, `tflite`, `openvino` and `aten` map each format's operators to the other modules' rules.
"""
