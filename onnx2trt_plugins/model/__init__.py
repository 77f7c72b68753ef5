"""Loading, saving, analysing and editing ONNX graphs."""
