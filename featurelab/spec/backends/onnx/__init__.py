"""The ONNX backend, which compiles a spec to one graph of standard operators."""
