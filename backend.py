"""afe as an ONNX backend: `onnx.backend.test.BackendTest(afe.backend)`."""

from .api.backend import prepare, run_model, run_node, supports_device

__all__ = ["prepare", "run_model", "run_node", "supports_device"]
