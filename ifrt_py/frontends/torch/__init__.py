"""Programs from PyTorch modules, which are exported to ONNX and checked against the module."""
