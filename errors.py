"""The errors that a user can cause. Each message names the cause and a way out."""


class AfeError(Exception):
    """The base of every error that a user can cause."""


class ModelError(AfeError):
    """The model or IR text is unreadable, invalid, or uses something that afe cannot compile."""


class TargetError(AfeError):
    """A target or mapping file is unreadable or invalid."""


class MappingError(AfeError):
    """A layer has no legal mapping, or the one given is not legal."""


class BuildError(AfeError):
    """The C compiler is missing or failed, or its output cannot be written."""


class PackageError(AfeError):
    """A package is damaged, too new, or cannot run on this machine."""


class InputError(AfeError):
    """The arrays given to a model or kernel do not suit it."""
