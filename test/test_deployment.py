"""Compiled models as standalone C, here and on an emulated Arm core."""

import shutil

import onnx
import pytest

import afe
from afe.targets.host import missing_features
from afe.targets.target import load_target
from afe.tools.afe import main
from arm import trace
from support import assert_close, model_path, program_path, random_feeds
from support.make import make_check, on_arm
from support.networks import classifier


def emit(model, tmp_path, target):
    assert main(["compile", str(model), "-o", str(tmp_path / "first"), "--emit", "c", "--target", target]) == 0
    return shutil.move(tmp_path / "first", tmp_path / "elsewhere")


@pytest.fixture
def small(tmp_path):
    onnx.save(classifier(), tmp_path / "small.onnx")
    return tmp_path / "small.onnx"


@pytest.mark.parametrize(("target", "cc"), [("host", "gcc"), ("host", "clang"), ("avx2", "gcc"), ("portable", "clang")])
def test_a_small_model_passes_its_self_test(small, tmp_path, target, cc):
    if missing := missing_features(load_target(target).cpu.isa):
        pytest.skip(f"this processor lacks {missing}")
    make_check(emit(small, tmp_path, target), f"CC={program_path(cc)}")


def test_arm_code_uses_vector_multiply_adds(small, tmp_path):
    folder = emit(small, tmp_path, "cortex-a65")
    make_check(folder, *on_arm(), "THREADS=0")
    total, multiply_adds = trace(folder / "selftest", b"model_run", b"model_close")
    products = 16 * 16 * 16 * (3 + 16) * 9
    assert products / 4 / 4 < multiply_adds < total  # four lanes, and Winograd saves at most a factor of four


@pytest.mark.skipif(not missing_features(load_target("cortex-a65").cpu.isa), reason="it would run here")
def test_a_cross_built_package_is_saved_and_interpreted_but_not_run(tmp_path):
    program_path("aarch64-linux-gnu-gcc")
    model = afe.compile(classifier(), "cortex-a65")
    feeds = random_feeds(model.inputs)
    assert_close(model.interpret(feeds), afe.compile(classifier()).run(feeds))
    model.save(tmp_path)
    for attempt in (lambda: model.run(feeds), lambda: afe.load(tmp_path)):
        with pytest.raises(afe.AfeError, match="this processor lacks"):
            attempt()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "yunet"])
@pytest.mark.parametrize("target", ["host", "cortex-a65"])
def test_float_models_pass_their_self_tests(tmp_path, name, target):
    options = (*on_arm(), "THREADS=0") if target == "cortex-a65" else ()
    make_check(emit(model_path(name), tmp_path, target), *options)


@pytest.mark.slow
@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_a_model_for_an_accelerator_passes_its_self_test(tmp_path, cc):
    folder = emit(model_path("tiny-kws-qdq"), tmp_path, "mlsoc")
    assert (folder / "src" / "afe_mla.c").exists()
    assert "the same bits" in make_check(folder, f"CC={program_path(cc)}")


@pytest.mark.slow
def test_an_int8_model_gives_the_same_bits_here_and_on_arm(tmp_path):
    golden = []
    for target, options in (("host", ()), ("cortex-a65", on_arm())):
        folder = emit(model_path("mobilenetv2-qdq"), tmp_path / target, target)
        assert make_check(folder, *options).count("the same bits") == 2  # on one thread, and on three
        golden.append((folder / "golden.bin").read_bytes())
    assert golden[0] == golden[1]
