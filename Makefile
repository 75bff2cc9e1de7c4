# Every target sets up what it needs in $(VENV). It takes Python 3.11 or later, and a C compiler.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= auto

BIN := $(abspath $(VENV))/bin
PIP := -m pip install --quiet --disable-pip-version-check
INSTALL := "$(BIN)/python" $(PIP) -c constraints.txt
export PATH := $(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-slow test-systems test-lowest fuzz fuzz-rtl lint format reference bench bench-speed bench-generate bench-mapper bench-rtl models transformers constraints clean
.NOTPARALLEL:

demo: $(VENV)/.demo
	"$(BIN)/python" examples/demo.py

test: $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 "$(BIN)/pytest" -q -n $(JOBS) --dist worksteal -m "not slow" $(ARGS)

# Tests of a model that cannot be fetched are skipped; with CI=true they fail.
test-slow: $(VENV)/.test $(VENV)/.programs
	-"$(BIN)/python" bench/models.py
	OPENBLAS_NUM_THREADS=1 "$(BIN)/pytest" -q -rfEs -n $(JOBS) --dist worksteal -m slow $(ARGS)

# Standalone C for every system, by every compiler. It needs Wine, and its first run takes some minutes.
test-systems: $(VENV)/.test
	"$(BIN)/pytest" -q test/systems.py $(ARGS)

# A test of each part that uses a library, on the lowest versions that pyproject.toml allows.
SMOKE := test/releases test/targets test/api/test_backend.py test/api/test_calibration.py test/api/test_sima.py \
	test/frontends/onnx/test_importer.py test/frontends/onnx/test_narrow_types.py test/runtime/test_stress.py \
	test/tools/test_compile.py test/tools/test_files_as_they_come.py test/tools/test_run.py
# But not these two, whose expected values are what the pinned pydantic and onnx.reference give.
NOT_SMOKE := shipped_schema or casts_round_every_kind
test-lowest: $(VENV)/.lowest
	OPENBLAS_NUM_THREADS=1 "$(VENV)/lowest/bin/pytest" -q -n $(JOBS) --dist worksteal -m "not slow" \
		-k "not ($(NOT_SMOKE))" $(SMOKE) $(ARGS)

fuzz: $(VENV)/.test
	"$(BIN)/python" test/fuzz.py --sanitize $(ARGS)

# Random layers on the RTL of several small targets, and synthesis to gates. It needs Verilator and Yosys.
fuzz-rtl: $(VENV)/.test
	"$(BIN)/python" test/fuzz_rtl.py $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/basedpyright" --pythonpath "$(BIN)/python"
	"$(BIN)/lint-imports"

format: $(VENV)/.lint
	"$(BIN)/ruff" format
	"$(BIN)/ruff" check --fix

# Write docs/reference/ again from the code.
reference: $(VENV)/.test
	"$(BIN)/python" test/reference.py

# Every figure of a CPU. A script that fails does not stop the others. With ARGS, only what those ask of bench/run.py.
bench: $(VENV)/.bench $(VENV)/.rivals
ifeq ($(strip $(ARGS)),)
	@status=0; $(MAKE) -k bench-speed bench-generate || status=1; \
	for script in accuracy adopted sizes memory web cortex_m arm; do \
		echo "bench/$$script.py"; "$(BIN)/python" bench/$$script.py || status=1; done; exit $$status
else
	"$(BIN)/python" bench/run.py $(ARGS)
endif

# Speed beside five rivals, compiling and loading, and the README's chart.
bench-speed: $(VENV)/.bench $(VENV)/.rivals
	-$(MAKE) transformers EXPORTS=--benchmark
	"$(BIN)/python" bench/run.py --json build/bench.json
	"$(BIN)/python" bench/chart.py build/bench.json docs/speed.svg

# Language and speech models beside their rivals. The first run exports the models and builds llama.cpp, which needs CMake.
bench-generate: $(VENV)/.test $(VENV)/.programs
	$(INSTALL) gguf==0.19.0 onnxruntime-genai==0.18.0
	"$(BIN)/python" bench/generate.py $(ARGS)

# Fail if the CPU mapper's choices are much slower than the best of their rivals.
bench-mapper: $(VENV)/.demo
	"$(BIN)/python" bench/cost_model.py --max-loss 1.25 --max-mean-loss 1.08 $(ARGS)

# Fail unless the RTL confirms the estimates, as in: make bench-rtl ARGS="model-qdq.onnx --target npu.yaml"
bench-rtl: $(VENV)/.demo
	"$(BIN)/python" bench/rtl.py $(ARGS)

models: $(VENV)/.demo
	"$(BIN)/python" bench/models.py

# Export ViT, DETR and DistilBERT for the slow tests. PyTorch gets an environment of its own, and only if one is missing.
transformers: $(VENV)/pyvenv.cfg
	@names="$$("$(BIN)/python" bench/models.py --unexported $(EXPORTS))" && if [ -n "$$names" ]; then \
		$(MAKE) "$(VENV)/.export" && "$(VENV)/export/bin/python" bench/export_transformers.py $$names; fi

# Pin the newest versions that pyproject.toml allows, for every Python and system.
# Then hold ml-dtypes at 0.5.4 by hand, unless it is mended: 0.7.0 takes 0.7 s to import, in every compile.
constraints: $(VENV)/.lint
	$(INSTALL) uv
	"$(BIN)/uv" pip compile --quiet --universal --python-version 3.11 --all-extras --no-annotate --no-header \
		--upgrade pyproject.toml -o constraints.txt

clean:
	rm -rf build dist *.egg-info

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("afe needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv "$(VENV)" || { rm -f "$@"; exit 1; }

$(VENV)/.demo $(VENV)/.test $(VENV)/.lint $(VENV)/.plot $(VENV)/.programs: $(VENV)/.%: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable ".[$*]"
	@touch "$@"

$(VENV)/.lowest: pyproject.toml constraints.txt .ci/lowest.py | $(VENV)/pyvenv.cfg
	$(PYTHON) -m venv --clear "$(VENV)/lowest"
	"$(BIN)/python" .ci/lowest.py > "$(VENV)/lowest/constraints.txt"
	"$(VENV)/lowest/bin/python" $(PIP) -c "$(VENV)/lowest/constraints.txt" --editable . \
		hypothesis jsonschema onnxruntime pytest pytest-xdist
	@touch "$@"

$(VENV)/.export: bench/export_requirements.txt | $(VENV)/pyvenv.cfg
	$(PYTHON) -m venv "$(VENV)/export"
	"$(VENV)/export/bin/python" $(PIP) -r $<
	@touch "$@"

# Without its dependencies, which leaves out its telemetry. Install iree-base-compiler too to compare compile times.
$(VENV)/.bench: $(VENV)/.demo $(VENV)/.plot
	$(INSTALL) --no-deps openvino==2026.5.1
	@touch "$@"

# Where MNN, ncnn and LiteRT cannot be installed, the benchmark goes on without them.
$(VENV)/.rivals: bench/rival_requirements.txt | $(VENV)/pyvenv.cfg
	$(PYTHON) -m venv "$(VENV)/rivals"
	-"$(VENV)/rivals/bin/python" $(PIP) --no-deps --ignore-requires-python -r $< && touch "$@"
