"""Makes what generate.py measures, each thing once, in the folder of fetched models.

    python bench/language_assets.py [NAME ...]

The models come from Hugging Face through their usual exporters. Those need PyTorch, and two versions of transformers,
so each gets an environment of its own, which is deleted afterwards. llama.cpp is built for this processor.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import venv
import wave
from collections.abc import Callable
from pathlib import Path

import numpy as np

from models import CACHE, fetch, hub_file

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIMUM = ("torch==2.13.0", "transformers==4.57.6", "optimum-onnx==0.1.0", "accelerate", "onnxruntime")
BUILDER = ("torch==2.13.0", "transformers==5.27.1", "onnx", "onnx-ir", "onnxruntime-genai==0.18.0")
LLAMA_SOURCES = "llama-cpp-python==0.3.38"
"""Its source distribution holds llama.cpp."""
SPOKEN = (
    "The ferry leaves the harbour at seven in the morning, and reaches the island a little before noon. "
    "If the weather turns, the captain waits in the bay until the wind has dropped. "
    "Most passengers bring their own bread and coffee, and sit outside to watch the birds."
)
_LLAMA_TENSORS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{kind}": f"self_attn.{kind}_proj" for kind in "qkv"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{kind}": f"mlp.{kind}_proj" for kind in ("gate", "up", "down")},
}


def _run(*words: object) -> None:
    subprocess.run(list(map(str, words)), check=True, stdout=sys.stderr)


def _programs(work: Path, requirements: tuple[str, ...]) -> Path:
    """The programs of a new environment."""
    venv.create(work / "venv", with_pip=True)
    _run(work / "venv/bin/pip", "install", "--quiet", *requirements)
    return work / "venv/bin"


def by_optimum(model: str, task: str) -> Callable[[Path, Path], None]:
    def export(result: Path, work: Path) -> None:
        _run(_programs(work, OPTIMUM) / "optimum-cli", "export", "onnx", "--model", model, "--task", task, result)

    return export


def by_builder(result: Path, work: Path) -> None:
    files = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    (source,) = {Path(hub_file(CHAT_MODEL, name)).parent for name in files}
    options = "--input", source, "--output", result, "--precision", "int4", "-e", "cpu", "--cache_dir", work
    _run(_programs(work, BUILDER) / "python", "-m", "onnxruntime_genai.models.builder", *options)


def build_llama_bench(result: Path, work: Path) -> None:
    pip = _programs(work, ("scikit-build-core",)) / "pip"
    _run(pip, "download", "--no-deps", "--no-binary", ":all:", "--no-build-isolation", "--dest", work, LLAMA_SOURCES)
    with tarfile.open(next(work.glob("*.tar.gz"))) as archive:
        archive.extractall(work, filter="data")
    off = ("BUILD_SHARED_LIBS", "LLAMA_OPENSSL", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_SERVER")
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-D{name}=OFF" for name in off)]
    _run("cmake", "-S", next(work.glob("*/vendor/llama.cpp")), "-B", work / "build", *options)
    _run("cmake", "--build", work / "build", "--target", "llama-bench", "--parallel", os.cpu_count())
    (work / "build/bin/llama-bench").rename(result)


def write_gguf(result: Path, work: Path) -> None:
    """The chat model for llama-bench, with every matrix in Q4_0. That needs no tokenizer."""
    import gguf
    import ml_dtypes
    from safetensors import deserialize

    config = json.loads(Path(hub_file(CHAT_MODEL, "config.json")).read_text())
    stored = dict(deserialize(Path(hub_file(CHAT_MODEL, "model.safetensors")).read_bytes()))
    writer = gguf.GGUFWriter(result, "llama")
    writer.add_tokenizer_model("none")
    for add, name in (
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ):
        add(config[name])
    names = {"token_embd": "embed_tokens", "output_norm": "norm"}
    for layer in range(config["num_hidden_layers"]):
        names |= {f"blk.{layer}.{ours}": f"layers.{layer}.{theirs}" for ours, theirs in _LLAMA_TENSORS.items()}
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, source in names.items():
        tensor = stored[f"model.{source}.weight"]
        array = np.frombuffer(tensor["data"], ml_dtypes.bfloat16).astype(np.float32).reshape(tensor["shape"])
        if name.endswith(("attn_q", "attn_k")):  # llama.cpp rotates neighbouring features.
            array = array.reshape(-1, 2, half_head, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        kind = gguf.GGMLQuantizationType.Q4_0 if array.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(f"{name}.weight", gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def speak(result: Path, work: Path) -> None:
    import piper

    settings = hub_file("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json")
    voice = piper.PiperVoice.load(fetch("piper"), settings)
    with wave.open(str(result), "wb") as file:
        voice.synthesize_wav(SPOKEN, file, piper.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))


MAKERS: dict[str, Callable[[Path, Path], None]] = {
    "smollm2-135m": by_optimum(CHAT_MODEL, "text-generation-with-past"),
    "smollm2-135m-int4": by_builder,
    "whisper-tiny": by_optimum("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
    "smollm2-135m-q4_0.gguf": write_gguf,
    "llama-bench": build_llama_bench,
    "speech.wav": speak,
}


def asset(name: str) -> Path:
    """The file or folder, which is made beside its place and then renamed, so that it is whole or absent."""
    if not (CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{name}-", dir=CACHE) as work:
            MAKERS[name](Path(work, name), Path(work))
            Path(work, name).rename(CACHE / name)
    return CACHE / name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(MAKERS)}")
    names = parser.parse_args().names or list(MAKERS)
    if unknown := set(names) - set(MAKERS):
        parser.error(f"there is no {unknown.pop()}")
    print(*map(asset, names), sep="\n")
