"""An ahead-of-time compiler from ONNX to native kernels.

The public names are imported on first use, so that running a package does not load the compiler.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from .dialects.common.operators import DEFERRED, register_operator
from .errors import AfeError
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .algebra.tessellation import TensorTessellateParameters
    from .api.chat import Tokenizer
    from .api.compile import compile
    from .api.entries import Entry
    from .api.generation import generate
    from .api.kernels.load import load_kernel
    from .api.quantize import quantize
    from .api.session.options import (
        ExecutionMode,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        get_available_providers,
        get_device,
        set_default_logger_severity,
    )
    from .api.session.session import InferenceSession
    from .runtime.model import Model, load
    from .runtime.state import State
    from .targets.backend import Backend


__all__ = [
    "AfeError",
    "Backend",
    "Entry",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "Model",
    "RunOptions",
    "SessionOptions",
    "State",
    "TensorTessellateParameters",
    "Tokenizer",
    "compile",
    "generate",
    "get_available_providers",
    "get_device",
    "load",
    "load_kernel",
    "quantize",
    "register_operator",
    "set_default_logger_severity",
]

_HOMES = {
    "Backend": ".targets.backend",
    "Entry": ".api.entries",
    "InferenceSession": ".api.session.session",
    "Model": ".runtime.model",
    "State": ".runtime.state",
    "TensorTessellateParameters": ".algebra.tessellation",
    "Tokenizer": ".api.chat",
    "compile": ".api.compile",
    "generate": ".api.generation",
    "load": ".runtime.model",
    "load_kernel": ".api.kernels.load",
    "quantize": ".api.quantize",
    "ExecutionMode": ".api.session.options",
    "GraphOptimizationLevel": ".api.session.options",
    "RunOptions": ".api.session.options",
    "SessionOptions": ".api.session.options",
    "get_available_providers": ".api.session.options",
    "get_device": ".api.session.options",
    "set_default_logger_severity": ".api.session.options",
}
_SUBMODULES = ("backend", "backends", "dsl", "ir", "mapping", "tbe")

# SiMa's `afe.backends` and `afe.ir` lie together in one folder.
__path__.append(os.path.join(__path__[0], "sima"))  # noqa: PTH118 (pathlib is slow to import)


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name], __name__), name)
    if name in _SUBMODULES:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


@register_operator(DEFERRED)
def _run_deferred(*arrays: object, **node: object) -> object:
    """Run an ONNX node whose shapes depend on the data.

    Packages name this operator but only the front end has it, so the two are joined here, above both.
    """
    return import_module(".frontends.onnx.run_time", __name__).run_node(*arrays, **node)
