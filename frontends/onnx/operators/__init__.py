"""ONNX operators, each a function that composes `graph` primitives."""
