"""PyTorch: its calls, its compiles, its modules as ops, and its times on CUDA."""
