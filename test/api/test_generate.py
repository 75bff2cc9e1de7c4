"""Language models from their folders, against ONNX Runtime with the caches carried by hand."""

import copy
import io
import json
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import afe
from afe.api.chat_template import render_chat
from afe.api.generation import Sampler
from afe.api.inspection.decoding import OrtDecoder
from afe.errors import InputError, ModelError, SizeError
from afe.frontends.onnx.decoders import fit_rotary_tables
from afe.tools.afe import main
from support.language import END, FRAMES, HEAD, VOCABULARY, WIDTH, grouped_decoder, write_folder, write_tokenizer
from support.make import make_check
from support.onnx_text import normal, parse
from support.oracle import assert_close, onnxruntime_outputs

CONTEXT = 40
KINDS = [pytest.param("plain", marks=pytest.mark.slow), "grouped"]
PROMPT = [5, 17, 8, 30, 4, 21, 9]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The folder of a kind of model, and its package."""
    made = {}

    def build(kind):
        if kind not in made:
            folder = write_folder(tmp_path_factory.mktemp(kind), kind)
            write_tokenizer(folder)
            afe.compile(folder, context=CONTEXT).save(folder / "package")
            made[kind] = folder, afe.load(folder / "package", threads=2)
        return made[kind]

    return build


@pytest.mark.parametrize("kind", KINDS)
def test_prompts_and_steps_give_onnxruntimes_logits(built, kind):
    folder, model = built(kind)
    oracle, state, interpreted = OrtDecoder(folder), model.new_state(), model.new_state()
    state._memory[:] = 0xFF
    rng = np.random.default_rng(0)
    for count in (19, 1, 1, 3, 1, 15):
        ids = rng.integers(0, VOCABULARY, count).tolist()
        entry, expected = model.entries["step" if count == 1 else "prompt"], oracle.read(ids)[None, None]
        assert_close(entry.run({"input_ids": [ids]}, state=state), [expected])
        assert_close(entry.interpret({"input_ids": [ids]}, state=interpreted), [expected])
    assert state.sizes == {"past": CONTEXT}


@pytest.mark.parametrize("kind", KINDS)
def test_no_kernel_copies_a_cache_and_a_prompt_has_one_row_of_logits(built, kind):
    _, model = built(kind)
    kernels = {name: [call.kernel for call in entry.manifest.calls] for name, entry in model.entries.items()}
    described = {
        name: json.loads(model.package.files[f"kernel_meta/{name}.json"].tobytes()) for name in kernels["step"]
    }
    cache_elements = model.new_state()["past_key_values.0.key"].shape[1] * CONTEXT * HEAD
    assert all(np.prod(kernel["outputs"][0]["shape"]) < cache_elements for kernel in described.values())
    assert model.entries["step"].manifest.scratch_bytes < cache_elements * 4
    assert f"?x{VOCABULARY}xf32" not in model.package.ir_of("prompt")


def test_greedy_tokens_end_at_the_limit_at_a_stop_or_with_the_context(built):
    folder, model = built("grouped")
    expected = OrtDecoder(folder).greedy(PROMPT, CONTEXT - len(PROMPT) + 1)
    assert list(afe.generate(model, PROMPT, stop=[])) == expected
    assert list(afe.generate(model, np.array([PROMPT]), max_tokens=5, stop=[])) == expected[:5]
    assert list(afe.generate(model, PROMPT, stop=[expected[4]])) == expected[: expected.index(expected[4])]
    assert model.manifest.language.stop == (END,)


def test_a_state_goes_on_from_its_last_token_and_a_copy_by_itself(built):
    folder, model = built("grouped")
    state = model.new_state()
    first = list(afe.generate(model, PROMPT, 4, [], state=state))
    other = copy.copy(state)
    for each, more in ((state, [6, 7]), (other, [11])):
        assert list(afe.generate(model, more, 5, [], state=each)) == OrtDecoder(folder).greedy(PROMPT + first + more, 5)
    state.reset()
    assert list(afe.generate(model, PROMPT, 4, [], state=state)) == first


def test_bad_input_is_refused_and_the_state_stays_usable(built):
    folder, model = built("grouped")
    state = model.new_state()
    first = list(afe.generate(model, PROMPT, 2, [], state=state))
    for options, message in [
        ({"prompt_ids": [1] * CONTEXT}, f"room for {CONTEXT}"),
        ({"prompt_ids": [1, VOCABULARY]}, "outside the vocabulary"),
        ({"prompt_ids": [-1]}, "outside the vocabulary"),
        ({"prompt_ids": "text"}, "token ids"),
        ({"prompt_ids": [0, 0, 4], "attention_mask": [0, 0, 1]}, "padding"),
        ({"prompt_ids": [4], "top_p": 0}, "top_p"),
        ({"prompt_ids": [4], "source": {}}, "no encoder"),
    ]:
        with pytest.raises(InputError, match=message):
            afe.generate(model, state=state, **options)
    with pytest.raises(SizeError, match="room for 0 to 40"):
        model.run({"input_ids": [[1] * CONTEXT]}, state=state)
    for id in (-1, VOCABULARY):
        with pytest.raises(InputError, match="vocabulary"):
            model.run({"input_ids": [[1, id]]}, state=state)
    with pytest.raises(InputError, match="padding"):
        model.run({"input_ids": [[1, 2]], "attention_mask": [[0, 1]]}, state=state)
    with pytest.raises(InputError, match="prompt is empty"):
        afe.generate(model, [])
    assert list(afe.generate(model, [], 6, [], state=state)) == OrtDecoder(folder).greedy(PROMPT + first, 6)


@pytest.mark.slow
def test_an_encoder_and_a_merged_decoder_share_one_state(built):
    folder, model = built("merged")
    oracle, state = OrtDecoder(folder), model.new_state()
    assert list(model.entries) == ["prompt", "step", "encode"]
    for scale, prompt in ((1, [3]), (-2, [3, 9, 12])):
        source = {"features": scale * normal(1, FRAMES, WIDTH)}
        oracle.reset(source)
        state.reset()
        assert list(afe.generate(model, prompt, 12, [], source=source, state=state)) == oracle.greedy(prompt, 12)
    digests = Counter(weight.digest for weight in model.manifest.weights if np.prod(weight.shape) >= WIDTH * WIDTH)
    assert set(digests.values()) == {1}
    with pytest.raises(InputError, match="'features'"):
        afe.generate(model, [3])


@pytest.mark.parametrize(
    ("kind", "missing"),
    [
        ("plain", "config.json"),
        ("plain", "model.onnx"),
        ("grouped", "model.onnx"),
        ("grouped", "model.onnx.data"),
        ("merged", "encoder_model.onnx"),
    ],
)
def test_a_missing_file_is_named(tmp_path, kind, missing):
    (write_folder(tmp_path, kind) / missing).unlink()
    with pytest.raises(ModelError, match=missing):
        afe.compile(tmp_path)


def test_a_context_past_the_models_positions_is_refused(tmp_path):
    with pytest.raises(ModelError, match="from 2 to 64"):
        afe.compile(write_folder(tmp_path, "plain"), context=65)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ((1.0, None, 1.0), [0.1, 0.4, 0.2, 0.3]),
        ((0.5, None, 1.0), [0.01, 0.16, 0.04, 0.09]),
        ((1.0, 3, 1.0), [0, 0.4, 0.2, 0.3]),
        ((1.0, None, 0.65), [0, 0.4, 0, 0.3]),
        ((1.0, 2, 0.5), [0, 1, 0, 0]),
    ],
)
def test_samples_follow_their_distribution(settings, weights):
    logits, draws = np.log(np.float32([0.1, 0.4, 0.2, 0.3])), 2000
    samplers = Sampler(*settings, seed=1), Sampler(*settings, seed=1)
    ids, again = ([sampler.choose(logits) for _ in range(draws)] for sampler in samplers)
    assert ids == again
    shares = np.bincount(ids, minlength=4) / draws
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.04)
    assert list(shares == 0) == [weight == 0 for weight in weights]


def test_the_command_applies_the_template_and_holds_a_conversation(built, capsys, monkeypatch):
    folder, _ = built("grouped")
    command = ["generate", str(folder / "package"), "--max-tokens", "4"]
    asked = [0, 5, 17, END, 1]
    expected = OrtDecoder(folder).greedy(asked, 4, [END])
    assert main([*command, "--prompt", "w5 w17"]) == 0
    printed = capsys.readouterr()
    words = {0: "user", 1: "assistant", 2: "system"}
    assert printed.out.split() == [words.get(id, f"w{id}") for id in expected]
    assert "tokens/s" in printed.err

    assert main([*command, "--prompt", "w5 w17", "--raw", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ids"] == OrtDecoder(folder).greedy([5, 17], 4, [END])

    monkeypatch.setattr("sys.stdin", io.StringIO(f"w5 w17\n{'w9 ' * CONTEXT}\nw8\n"))
    assert main(command) == 1  # The line that is too long is left out.
    second = OrtDecoder(folder).greedy([*asked, *expected, END, 0, 8, END, 1], 4, [END])
    assert capsys.readouterr().out.splitlines()[1].split() == [words.get(id, f"w{id}") for id in second]

    assert main([*command, "--prompt", "w5 " * CONTEXT]) == 1
    assert "--context" in capsys.readouterr().err


@pytest.mark.slow
def test_the_c_example_gives_onnxruntimes_tokens(tmp_path):
    folder, sources = write_folder(tmp_path / "model", "grouped"), tmp_path / "c"
    assert main(["compile", str(folder), "-o", str(sources), "--emit", "c", "--context", "30"]) == 0
    make_check(sources)
    example, program = Path(afe.__file__).parent / "examples" / "generate.c", tmp_path / "generate"
    flags = ["-Wall", "-Wextra", "-Werror", "-I", sources]
    subprocess.run(["cc", *flags, example, sources / "libmodel.a", "-lm", "-pthread", "-o", program], check=True)
    printed = subprocess.check_output([program, *map(str, PROMPT)], text=True)
    assert list(map(int, printed.split())) == OrtDecoder(folder).greedy(PROMPT, 30 - len(PROMPT) + 1, [END])
    refused = subprocess.run([program, "4", "-1"], capture_output=True, text=True)
    assert refused.returncode == 1
    assert "vocabulary" in refused.stderr


@pytest.mark.slow
def test_attention_over_a_cache_in_float16_is_close(tmp_path):
    folder = write_folder(tmp_path, "grouped")
    model, oracle = afe.compile(folder, context=CONTEXT, cache="float16"), OrtDecoder(folder)
    state = model.new_state()
    for ids in (PROMPT * 3, [4], [9], PROMPT):
        logits = model.entries["step" if len(ids) == 1 else "prompt"].run({"input_ids": [ids]}, state=state)
        assert_close(logits, [oracle.read(ids)[None, None]], 2e-3)  # float16 has 11 bits


def test_streamed_text_waits_for_whole_characters_and_keeps_spaces(built):
    from tokenizers import Tokenizer, decoders, models

    tokenizer = afe.Tokenizer(built("grouped")[1])
    pieces = ["\u2581caf", "<0xC3>", "<0xA9>", "\u2581au", "\u2581lait"]
    tokenizer._tokenizer = Tokenizer(models.WordLevel({piece: id for id, piece in enumerate(pieces)}, pieces[0]))
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer._tokenizer.decoder = decoders.Sequence(steps)
    assert list(tokenizer.stream(range(5))) == ["caf", "\xe9", " au", " lait"]
    assert list(tokenizer.stream([4], after=[3])) == [" lait"]


@pytest.mark.slow
def test_a_windowed_cache_gives_what_a_full_one_does(tmp_path):
    folder = write_folder(tmp_path, "grouped")
    onnx.save(grouped_decoder(", local_window_size = 5"), folder / "model.onnx")
    expected = OrtDecoder(folder).greedy(PROMPT, 12)
    onnx.save(grouped_decoder(", local_window_size = 5, sliding_window_cache = 1"), folder / "model.onnx")
    assert list(afe.generate(afe.compile(folder, context=CONTEXT), PROMPT, 12, [])) == expected
    assert OrtDecoder(folder).greedy(PROMPT, 12) == expected


def test_a_template_has_what_transformers_gives_it_and_no_more():
    template = "{% if tools is not none %}tools{% endif %}{% generation %}{{ messages[0] | tojson }}{% endgeneration %}"
    assert render_chat(template, [{"role": "<\xe9>", "content": ""}], {}) == '{"role": "<\xe9>", "content": ""}'
    with pytest.raises(InputError, match="template failed"):
        render_chat("{{ messages.append(1) }}", [], {})


def test_an_if_between_rotary_tables_gets_one_shape():
    def branch(rows):
        table = f"float[{rows}, 1] {{{', '.join(map(str, range(1, rows + 1)))}}}"
        return f"b () => (float[] t{rows}) {{ t{rows} = Constant <value = {table}> () }}"

    model = parse(f"""g (bool is_long, float[1, 1, 1, 2] x, int64[1, 1] at) => (float[] y) {{
      angles = If (is_long) <then_branch = {branch(6)}, else_branch = {branch(2)}>
      y = com.microsoft.RotaryEmbedding (x, at, angles, angles)
    }}""")
    cases = [{"is_long": np.array(at > 1), "x": normal(1, 1, 1, 2), "at": np.array([[at]])} for at in (1, 3)]
    expected = [onnxruntime_outputs(model, feeds) for feeds in cases]
    fit_rotary_tables(model.graph, 4)
    compiled = afe.compile(model, strict=True)
    for feeds, outputs in zip(cases, expected, strict=True):
        assert_close(compiled.run(feeds), outputs)
