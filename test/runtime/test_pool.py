import subprocess
from pathlib import Path

import pytest

from support import ROOT

RUNTIME = ROOT / "runtime" / "c"


@pytest.mark.parametrize("flags", [[], pytest.param(["-fsanitize=thread", "-Wno-tsan"], marks=pytest.mark.slow)])
def test_the_pool_under_stress(tmp_path, flags):
    def run_c(*sources):
        built = subprocess.run(["cc", "-O2", "-pthread", *flags, "-I", RUNTIME, *sources, "-o", tmp_path / "program"])
        return built.returncode or subprocess.run([tmp_path / "program"], timeout=300).returncode

    (tmp_path / "empty.c").write_text("int main(void) { return 0; }")
    if flags and run_c(tmp_path / "empty.c"):
        pytest.skip("ThreadSanitizer does not work on this machine")
    assert run_c(Path(__file__).with_name("pool_stress.c"), RUNTIME / "afe_runtime.c") == 0
