"""The processors that a model is partitioned over."""

from enum import Enum


class Backend(Enum):
    """Where an operation runs."""

    MLA = "mla"
    """The machine-learning accelerator."""
    APU = "arm"
    """The application processor, x86 or Arm, running compiled kernels."""
    EV = "ev"
    """The DSP, which converts data on its way to and from the accelerator."""
    CPU = "llvm"
    """The fallback for operators that have no compiled kernel: the interpreter runs them."""
    NONE = "none"
    """Operations outside every partition, such as making a tuple and getting its items."""

    @classmethod
    def get_backend_from_name(cls, name: str) -> "Backend | None":
        """The back end with this value ("arm") or name ("APU", in any case), if there is one."""
        return next((backend for backend in cls if name.lower() in (backend.value, backend.name.lower())), None)
