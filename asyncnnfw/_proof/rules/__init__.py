"""For each operator, where the rows go.

`onnx`, `tflite` and `openvino` map each format's operators to the rules in the other modules.
"""
