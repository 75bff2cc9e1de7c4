"""An ahead-of-time compiler from ONNX to native kernels."""
