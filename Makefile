# Each target makes the environment that it needs. PYTHON picks the interpreter.
PYTHON ?= python3
# onnxruntime-training has no wheel for a later Python.
PYTHON_311 ?= python3.11
# The newest that onnxruntime has a wheel for.
PYTHON_NEWEST ?= python3.14
TORCH = torch==2.13.0
INSTALL = -m pip install --quiet --no-compile --disable-pip-version-check
KERNELS = ortdata/_backends/native/libortdata_baseline.so
PYTEST = -m pytest -q -n 2 --dist worksteal

export ORT_DISABLE_TELEMETRY = 1
# The installs compile nothing, so each process would otherwise compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-standard test-training test-newest test-cuda
.PHONY: fuzz lint docs bench bench-training clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: .venv/ready
	.venv/bin/python $(PYTEST) -m "not slow and not browser" $(ARGS)

# These download models and packages, and need Node and the Debian packages that .ci/run lists.
test-slow: .venv/ready examples/web/node_modules
	.venv/bin/python -m pytest -q -m "slow or browser" $(ARGS)

# The trainer on the standard graph, which is what runs where the kernels were not built.
TRAINER = $(addprefix tests/,adapters callbacks layers losses optim training cuda/test_device_steps.py)
test-standard: .venv/ready
	ORTDATA_KERNELS=standard \
		.venv/bin/python $(PYTEST) -m "not slow and not stock_only" $(TRAINER) $(ARGS)

# On onnxruntime-training 1.19.2, the oldest runtime, with every other dependency at its floor.
test-training: .venv-training/ready
	.venv-training/bin/python $(PYTEST) -m "not slow and not browser and not stock_only" $(ARGS)

# What depends most on the interpreter, and needs no torch: pickles, bytecode, processes and files.
QUICK = tests/data tests/loader tests/callbacks tests/test_public_api.py tests/cli/test_main.py \
	tests/training/test_stored.py tests/training/test_trainer.py tests/estimators/test_conventions.py
test-newest: .venv-newest/ready
	.venv-newest/bin/python $(PYTEST) -m "not slow and not stock_only" $(QUICK) $(ARGS)

# onnxruntime-gpu and NVRTC, which it downloads, on a stand-in for the GPU's libraries.
test-cuda: .venv/ready
	.venv/bin/python -m tests.cuda.stand_in -q tests/cuda $(ARGS)

# Random torch modules against autograd. ARGS="100 200" runs those seeds alone.
fuzz: .venv/ready
	.venv/bin/python -m tests.differential.fuzz $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	find ortdata tests -name '*.cpp' -o -name '*.h' -o -name '*.cuh' \
		| xargs .venv/bin/clang-format --dry-run -Werror
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo --no-cache

docs: .venv/ready
	.venv/bin/python -m docs.generate

bench: .venv/ready-bench
	.venv/bin/python -m benchmarks $(ARGS)

bench-training: .venv-training/ready
	.venv-training/bin/python -m benchmarks.training_runtime

clean:
	rm -rf .venv .venv-* build dist *.egg-info examples/web/node_modules ortdata/_backends/native/*.so

# An install would compile these too. Made first, they are compiled once for all environments.
$(KERNELS): $(shell find ortdata/_backends/native/src -type f) ortdata/_backends/native/build.py
	$(PYTHON) ortdata/_backends/native/build.py

.venv/ready .venv-training/ready .venv-newest/ready: | $(KERNELS)

.venv-demo/ready: pyproject.toml setup.py
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(INSTALL) -e .
	touch $@

.venv/ready: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) $(TORCH)
	.venv/bin/python $(INSTALL) -e ".[test,test-slow,lint]"
	touch $@

.venv/ready-bench: .venv/ready
	.venv/bin/python $(INSTALL) -e ".[bench]"
	touch $@

# Each `name>=version` that is declared becomes a constraint, `name==version`. The oldest
# scikit-learn parametrizes its checks with a generator, which pytest 10 refuses.
.venv-training/ready: pyproject.toml setup.py
	$(PYTHON_311) -m venv .venv-training
	grep -ohE '"[a-z0-9-]+>=[0-9.]+' $^ | sed '/setuptools/d; s/"//; s/>=/==/' > .venv-training/floors.txt
	echo 'pytest<10' >> .venv-training/floors.txt
	ORTDATA_RUNTIME=onnxruntime-training-cpu .venv-training/bin/python $(INSTALL) \
		-c .venv-training/floors.txt $(TORCH) -e ".[test]"
	touch $@

.venv-newest/ready: pyproject.toml setup.py
	$(PYTHON_NEWEST) -m venv .venv-newest
	.venv-newest/bin/python $(INSTALL) -e ".[test-quick]"
	touch $@

examples/web/node_modules: examples/web/package.json
	npm install --prefix examples/web
	touch $@
