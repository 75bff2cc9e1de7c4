"""The folder in which optimum or onnxruntime-genai's builder leaves a language model: its files and its settings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from ...errors import ModelError

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
"""What a package keeps of the folder, for `afe generate`."""

_GENAI, _CONFIG, _GENERATION = "genai_config.json", "config.json", "generation_config.json"
_MERGED = ("decoder_model_merged.onnx", "model.onnx")
_FIRST, _WITH_PAST, _ENCODER = "decoder_model.onnx", "decoder_with_past_model.onnx", "encoder_model.onnx"
_LIMITS = ("context_length", "max_position_embeddings", "max_target_positions", "n_positions")
"""The names that configurations have for the most tokens that a model can read."""
_EXPORT_AGAIN = "Export the model again, with optimum or with onnxruntime-genai's builder"


@dataclass(frozen=True)
class ModelFolder:
    """The models of a folder. `first` reads a prompt's start and `later` the rest; mostly they are one file."""

    first: Path
    later: Path
    encoder: Path | None
    settings: Mapping[str, Any]
    """Those of all its configuration files, in one dict."""
    files: Mapping[str, bytes]
    """Those of the `TOKENIZER_FILES` that it has."""

    @staticmethod
    def read(path: Path) -> "ModelFolder":
        """`path` is the folder, or the decoder's file in it."""
        if not path.exists():
            raise ModelError(f"cannot read {path}: there is no such folder")
        folder = path if path.is_dir() else path.parent
        if folder.name == "onnx" and not (folder / _CONFIG).exists():
            folder = folder.parent  # Model hubs keep the ONNX files one level down.
        settings = _settings(folder)
        models = path.parent if path.is_file() else folder
        if not any(models.glob("*.onnx")) and (models / "onnx").is_dir():
            models /= "onnx"
        first, later = (path, path) if path.is_file() else _decoders(models, settings)
        encoder = _existing(models / _ENCODER) if settings.get("is_encoder_decoder") else None
        files = {name: _contents(folder / name) for name in TOKENIZER_FILES if (folder / name).is_file()}
        return ModelFolder(first, later, encoder, settings, files)

    def number(self, *names: str) -> int | None:
        """The first of these settings that is a whole number."""
        return next((value for name in names if type(value := self.settings.get(name)) is int), None)

    def ids(self, name: str) -> tuple[int, ...]:
        """A setting that is one token's id, or a list of them, or absent."""
        value = self.settings.get(name)
        listed = cast(list[Any], value) if isinstance(value, list) else [value]
        return tuple(id for id in listed if type(id) is int)

    @property
    def longest_context(self) -> int | None:
        return self.number(*_LIMITS)


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def _document(path: Path) -> dict[str, Any]:
    """A JSON file's settings, and none if there is no such file."""
    if not path.exists():
        return {}
    try:
        document = json.loads(_contents(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not JSON: {error}. {_EXPORT_AGAIN}") from None
    if not isinstance(document, dict):
        raise ModelError(f"{path} does not hold settings. {_EXPORT_AGAIN}")
    return cast(dict[str, Any], document)


def _section(document: Mapping[str, Any], name: str) -> dict[str, Any]:
    section = document.get(name)
    return cast(dict[str, Any], section) if isinstance(section, dict) else {}


def _settings(folder: Path) -> dict[str, Any]:
    if not (folder / _GENAI).exists() and not (folder / _CONFIG).exists():
        raise ModelError(
            f"{folder} is a folder with no {_CONFIG} or {_GENAI}. Give an .onnx file, or the whole folder of a "
            "language model, as optimum or onnxruntime-genai's builder wrote it"
        )
    config, genai = _document(folder / _CONFIG), _section(_document(folder / _GENAI), "model")
    layers = [_section(config, "text_config"), config, _document(folder / _GENERATION), genai]
    layers.append(_section(genai, "decoder"))
    return {name: value for layer in layers for name, value in layer.items() if value is not None}


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ModelError(f"{path} is missing: copy the whole folder, or export the model again")
    return path


def _decoders(folder: Path, settings: Mapping[str, Any]) -> tuple[Path, Path]:
    if isinstance(named := settings.get("filename"), str):
        path = _existing(folder / Path(named).name)
        return path, path
    for name in _MERGED:
        if (folder / name).is_file():
            return folder / name, folder / name
    if (folder / _FIRST).is_file() or (folder / _WITH_PAST).is_file():
        return _existing(folder / _FIRST), _existing(folder / _WITH_PAST)
    raise ModelError(
        f"{folder} has no {' or '.join(reversed(_MERGED))}. Copy the whole folder, or give the decoder's .onnx file "
        "and --context"
    )
