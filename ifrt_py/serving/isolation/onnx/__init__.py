"""Runs ONNX on symbols. Shapes are worked out on the way, as the model leaves them open."""
