"""Export to other libraries' formats. An exported model takes a float64 matrix with one column per feature."""

FORMATS = ("lightgbm", "onnx")
