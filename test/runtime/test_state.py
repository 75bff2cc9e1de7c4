"""State and entry points, against numpy and against ONNX Runtime with the state carried by hand."""

import pickle

import numpy as np
import onnx
import pytest

import afe
from afe.api.compiler import Compilation
from afe.dialects.common.module import main_function
from afe.dialects.common.tensors import dtype_of
from afe.dialects.text import parse_module, print_module
from afe.errors import InputError, ModelError, SizeError
from afe.runtime.interpreter import interpret
from afe.targets.target import load_target
from afe.tools.afe import main
from support.files import model_path
from support.language import HEAD, KEY_HEADS, grouped_decoder
from support.make import make_check
from support.onnx_text import normal, parse
from support.oracle import assert_close, onnxruntime_outputs

SWAP = """g (float[3] a, float[3] x, float[3] b, int64[1] at) => (float[1] y, float[3] next_a, float[3] next_b) {
  next_a = Add (b, x)
  next_b = Identity (a)
  y = Gather (a, at)
}"""
SWAP_STATE = {"a": "next_a", "b": "next_b"}
GROW = """g (float[2, new, 4] x, float[2, past, 4] cache) => (float[] y, float[] whole) {
  whole = Concat <axis = 1> (cache, x)
  flat = Reshape (whole, line)
  y = CumSum (flat, zero)
}"""
GROW_OPTIONS = {"state": {"cache": "whole"}, "dims": {"new": (1, 5), "past": (0, 9)}}


def growing():
    return parse(GROW, line=[-1], zero=0)


def test_a_run_reads_only_old_values_and_one_that_fails_changes_none():
    model = afe.compile(parse(SWAP), state=SWAP_STATE)
    assert ([x.name for x in model.inputs], [x.name for x in model.outputs]) == (["x", "at"], ["y"])
    state, a, b = model.new_state(), np.zeros(3), np.zeros(3)
    for step in range(4):
        x = np.float32([1, 2, 3]) * (step + 1)
        with pytest.raises(InputError, match="out of range"):
            model.run({"x": x, "at": [3]}, state=state)
        assert model.run({"x": x, "at": [1]}, state=state) == [a[1]]
        a, b = b + x, a
        assert (state["a"].tolist(), state["b"].tolist()) == (a.tolist(), b.tolist())
    assert model.run({"x": x, "at": [1]}) == [0]
    assert pickle.loads(pickle.dumps(state))["a"].tolist() == a.tolist()
    state.reset()
    assert not state["a"].any()


def test_a_cache_grows_to_its_room_and_serves_readers_that_need_it_dense(tmp_path):
    afe.compile(growing(), **GROW_OPTIONS).save(tmp_path / "package")
    for model in (afe.load(tmp_path / "package"), afe.compile(tmp_path / "package" / "model.mlir")):
        state, parts = model.new_state(), [normal(2, length, 4) for length in (3, 1, 5)]
        for count, part in enumerate(parts, 1):
            whole = np.concatenate(parts[:count], 1)
            assert_close(model.run({"x": part}, state=state), [whole.cumsum()])
            np.testing.assert_array_equal(state["cache"], whole)
        with pytest.raises(SizeError, match="from 9 to 10"):
            model.run({"x": parts[1]}, state=state)
        state.sizes["past"] = 10**9
        with pytest.raises(SizeError, match="must be from 0 to 9"):
            model.run({"x": parts[1]}, state=state)


def test_a_cache_in_float16_holds_each_number_rounded_once():
    model = afe.compile(growing(), cache="float16", **GROW_OPTIONS)
    state, parts = model.new_state(), [normal(2, 3, 4), normal(2, 2, 4)]
    model.run({"x": parts[0]}, state=state)
    whole = np.concatenate(parts, 1).astype(np.float16)
    assert_close(model.run({"x": parts[1]}, state=state), [whole.astype(np.float32).cumsum()])
    assert_close([state["cache"]], [whole], 0)
    assert "float16" in model.manifest.notices[0]


def test_a_window_that_slides_is_copied_into_its_room():
    text = """g (float[2, new] x, float[2, past] kept) => (float[] y, float[] last) {
      whole = Concat <axis = 1> (kept, x)
      last = Slice (whole, start, end, axis)
      y = ReduceSum (whole, axis)
    }"""
    model = parse(text, start=[-4], end=[1000], axis=[1])
    compiled = afe.compile(model, state={"kept": "last"}, dims={"new": (1, 3), "past": (0, 4)})
    state, kept = compiled.new_state(), np.zeros((2, 0), np.float32)
    for length in (1, 2, 3, 2):
        y, kept = onnxruntime_outputs(model, {"x": normal(2, length), "kept": kept})
        assert_close(compiled.run({"x": normal(2, length)}, state=state), [y])
        np.testing.assert_array_equal(state["kept"], kept)


@pytest.mark.parametrize("cache", ["float32", "float16"])
def test_the_text_after_each_pass_parses_and_means_the_same(cache):
    x, old = (np.round(normal(2, length, 4) * 8) for length in (2, 3))
    whole = np.concatenate([old, x], 1)

    def check(name, module):
        dtype = dtype_of(main_function(module).args[1])
        outputs = interpret(parse_module(print_module(module)), [x, old.astype(dtype)])
        assert_close(outputs, [whole.cumsum(), whole.astype(dtype)])

    Compilation(growing(), load_target("host"), after=check, cache=cache, **GROW_OPTIONS).program()


def test_entry_points_share_weights_and_state(tmp_path):
    weights = normal(96, 64)
    write = parse(
        "g (float[rows, 96] x) => (float[] y) { p = MatMul (x, w) y = ReduceMax (p, axis) }", w=weights, axis=[0]
    )
    read = parse(
        """g (float[1, 96] x, float[1, 64] top, float gain) => (float[] y) {
          p = MatMul (x, w)
          s = Mul (top, gain)
          y = Sub (p, s)
        }""",
        w=weights,
    )
    entries = {
        "write": afe.Entry(write, dims={"rows": (1, 20)}, state={"top": "y"}),
        "read": afe.Entry(read, state={"top": None}, constants={"gain": 2.0}),
    }
    afe.compile(entries).save(tmp_path / "package")
    model = afe.load(tmp_path / "package")
    assert [weight.shape for weight in model.manifest.weights].count(weights.shape) == 1
    state, rows, row = model.new_state(), normal(11, 96), normal(1, 96)
    assert model.run({"x": rows}, state=state) == []
    for run in (model.entries["read"].run, pickle.loads(pickle.dumps(model.entries["read"])).interpret):
        assert_close(run({"x": row}, state=state), [row @ weights - 2 * (rows @ weights).max(0)])
    with pytest.raises(InputError, match="another model"):
        model.run({"x": rows}, state=afe.compile(parse(SWAP), state=SWAP_STATE).new_state())


@pytest.mark.slow
def test_grouped_attention_on_state_refuses_a_padded_mask():
    model, caches = grouped_decoder(), {f"past_key_values.0.{kind}": f"present.0.{kind}" for kind in ("key", "value")}
    dims = {"batch": 1, "tokens": (1, 4), "past": (0, 8), "total": (1, 8), "head_size": HEAD}
    compiled = afe.compile(model, state=caches, dims=dims)
    state, ids = compiled.new_state(), np.array([[0, 4, 5]])
    with pytest.raises(SizeError, match="padding"):
        compiled.run({"input_ids": ids, "attention_mask": [[0, 1, 1]]}, state=state)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    empty = dict.fromkeys(caches, np.zeros((1, KEY_HEADS, 0, HEAD), np.float32))
    expected = onnxruntime_outputs(model, feeds | empty)
    assert_close([*compiled.run(feeds, state=state), *(state[name] for name in caches)], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"cache": "all"}}, "no tensor named 'all'"),
        ({"state": {"memory": "whole"}, "dims": {"new": 1, "past": 2}}, "no input is named 'memory'"),
        ({"dims": {"new": 1, "past": 2}}, "range from 0"),
        ({"state": ["cache"]}, "must be a dict"),
        ({"constants": {"x": np.zeros(3, np.float32)}}, "shape"),
        ({"calibration": []}, "quantize each model first"),
    ],
)
def test_ties_that_cannot_hold_are_refused(options, message):
    with pytest.raises(afe.AfeError, match=message):
        afe.compile(growing(), **GROW_OPTIONS | options)


def test_entry_points_need_plain_names():
    with pytest.raises(ModelError, match="cannot name an entry point"):
        afe.compile({"../x": afe.Entry(growing())})


def test_state_in_plain_c(tmp_path):
    onnx.save(parse(SWAP), tmp_path / "swap.onnx")
    ties = [f"--state={name}={output}" for name, output in SWAP_STATE.items()] + ["--constant=at=[2]"]
    assert main(["compile", str(tmp_path / "swap.onnx"), "-o", str(tmp_path / "c"), "--emit", "c", *ties]) == 0
    assert make_check(tmp_path / "c").count("the same bits") == 4  # two runs, on one thread and on three


@pytest.mark.slow
def test_silero_vad_streams():
    path, rate = model_path("silero-vad"), np.array(16000)
    shapes = {"input": (1, 576), "state": (2, 1, 128)}
    model = afe.compile(path, shapes=shapes, state={"state": "stateN"}, constants={"sr": rate})
    state, carried = model.new_state(), np.zeros(shapes["state"], np.float32)
    for chunk in normal(6, 1, 576) / 4:
        expected, carried = onnxruntime_outputs(onnx.load(path), {"input": chunk, "state": carried, "sr": rate})
        assert_close([*model.run({"input": chunk}, state=state), state["state"]], [expected, carried])
