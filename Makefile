PYTHON ?= python3
# The release that the tests have been run with. Installing the package itself never asks for one.
TORCH ?= torch==2.13.0
FLOOR := torch==2.9.0 diffusers==0.39.0 xfuser==0.7.0
FLOOR_TESTS := TestFlux or TestQwen or TestWan or TestZImage or test_each_cache or test_folders or test_forms or test_faults or dtype_reaches \
	or test_lanes or (test_compile and not qwen21) or (test_placement and not torchaos) or test_foreign_code \
	or test_features_change
QUICK_TESTS := (guidance_on_and_off_with and (U3 or U2xR2 or C2xU2)) or random_shapes or test_traffic or test_schedule \
	or test_segments or test_host_work or test_lifetimes or test_isolation or test_agreement or test_guidance.py \
	or test_describe or test_one_process or test_options or test_prompts
FAMILIES := flux qwen wan zimage cogvideox mochi sdxl
BIN := .venv/bin
COVERAGE := $(BIN)/coverage
SLOW_LINK := benchmarks/slow_link.sh

export COVERAGE_RCFILE := $(CURDIR)/coverage.ini
export GLOO_SOCKET_IFNAME ?= lo
export DIFFUSERS_VERBOSITY ?= error
export TRANSFORMERS_VERBOSITY ?= error
export LOG_LEVEL ?= error

.PHONY: demo quick test test-newest test-exhaustive test-floor soak lint bench gpu-check browser

demo: .venv/dev
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/python -m harness.torchrun --nproc_per_node=2 -m examples.demo results/demo

test: .venv/dev browser
	$(COVERAGE) erase
	$(COVERAGE) run -m pytest -q
	$(COVERAGE) combine -q
	$(COVERAGE) html -q --fail-under=0
	$(COVERAGE) report
	@for file in $(filter-out %/__init__.py,$(wildcard $(FAMILIES:%=wrapper/%/*.py))); do \
		$(COVERAGE) report --include=$$file >/dev/null || { echo "$$file is under 95% covered"; exit 1; }; done

quick: .venv/dev
	$(BIN)/pytest -q -k "$(QUICK_TESTS)"

test-exhaustive: .venv/dev
	$(BIN)/pytest -q --exhaustive

soak: .venv/dev
	$(BIN)/pytest -q --exhaustive -k soak

# The newest releases, in an environment of their own. When they pass, move the pins in constraints.txt up to them.
test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install -q --upgrade --upgrade-strategy eager torch -e ".[cpu,dev,serve]"
	.venv-newest/bin/pytest -q

# The oldest releases that are supported, in an environment of their own.
test-floor:
	$(PYTHON) -m venv .venv-floor
	.venv-floor/bin/pip install -q $(FLOOR) -e ".[cpu,serve]" pytest openai ipykernel playwright
	.venv-floor/bin/pytest -q --ignore=tests/test_pipelines.py --ignore=tests/test_catalogue.py -k "$(FLOOR_TESTS)"

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: export CUDA_VISIBLE_DEVICES :=
bench: .venv/bench
	$(BIN)/python -m benchmarks.speed --link loopback
	$(SLOW_LINK) $(BIN)/python -m benchmarks.speed --link slow
	$(SLOW_LINK) $(BIN)/python -m benchmarks.speed --link tight
	$(SLOW_LINK) $(BIN)/python -m benchmarks.lanes
	$(BIN)/python -m benchmarks.unet --link loopback
	$(SLOW_LINK) $(BIN)/python -m benchmarks.unet --link slow
	for name in host unequal checks vae caches activations memory loading placement streaming video scale shares requests serving sheet fit report; do $(BIN)/python -m benchmarks.$$name || exit; done

# It sees the packages of $(PYTHON), so that your own torch is the one that is checked, and adds to them only here.
gpu-check:
	$(PYTHON) -c "import torch"
	$(PYTHON) -m venv .venv-gpu
	$(PYTHON) -c "import sys; print(*(path for path in sys.path if path.endswith('-packages')), sep='\n')" > "$$(echo .venv-gpu/lib/*/site-packages)/yours.pth"
	.venv-gpu/bin/pip install -q "setuptools>=70.1" pytest torchao
	.venv-gpu/bin/pip install -q --no-build-isolation -e .
	.venv-gpu/bin/python -m benchmarks.gpu_check

# For the tests of the results page, which are skipped where these cannot be installed. Firefox needs the codec.
browser:
	-{ command -v chromium && command -v firefox-esr; } >/dev/null || \
		{ apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium firefox-esr libavcodec-extra; } >/dev/null

.venv/dev: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/pip install -q "$(TORCH)"
	$(BIN)/pip install -q -c constraints.txt -e ".[cpu,dev,serve]"
	touch $@

.venv/bench: .venv/dev
	$(BIN)/pip install -q -e ".[bench]"
	touch $@
