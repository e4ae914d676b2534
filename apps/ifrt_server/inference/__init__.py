"""The Open Inference Protocol, which Triton's and KServe's clients speak, over HTTP and gRPC."""
