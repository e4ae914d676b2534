"""Programs whose format is ONNX. Reading and saving one imports neither onnx nor jax."""
