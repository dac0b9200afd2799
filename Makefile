# Each target makes the environment that it needs. PYTHON picks the interpreter.
PYTHON ?= python3
# onnxruntime-training has no wheel for a later Python.
PYTHON_311 ?= python3.11
TORCH = torch==2.13.0
INSTALL = -m pip install --quiet --no-compile --disable-pip-version-check
PYTEST = -m pytest -q -n 2 --dist worksteal

export ORT_DISABLE_TELEMETRY = 1
# The installs compile nothing, so each process would otherwise compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-training fuzz lint docs bench bench-training clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: .venv/ready
	.venv/bin/python $(PYTEST) -m "not slow and not browser" $(ARGS)

# These download models and packages, and need Node, Chromium and Debian's dataset-fashion-mnist.
test-slow: .venv/ready examples/web/node_modules
	.venv/bin/python $(PYTEST) -m "slow or browser" $(ARGS)

test-training: .venv-training/ready
	.venv-training/bin/python $(PYTEST) -m "not slow and not browser and not stock_only" $(ARGS)

# Random torch modules against autograd. ARGS="100 200" runs those seeds alone.
fuzz: .venv/ready
	.venv/bin/python -m tests.differential.fuzz $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo --no-cache

docs: .venv/ready
	.venv/bin/python -m docs.generate

bench: .venv/ready-bench
	.venv/bin/python -m benchmarks $(ARGS)

bench-training: .venv-training/ready
	.venv-training/bin/python -m benchmarks.training_runtime

clean:
	rm -rf .venv .venv-demo .venv-training build dist *.egg-info examples/web/node_modules

.venv-demo/ready: pyproject.toml setup.py
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(INSTALL) -e .
	touch $@

.venv/ready: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) $(TORCH)
	.venv/bin/python $(INSTALL) -e ".[test,lint]"
	touch $@

.venv/ready-bench: .venv/ready
	.venv/bin/python $(INSTALL) -e ".[bench]"
	touch $@

.venv-training/ready: pyproject.toml setup.py
	$(PYTHON_311) -m venv .venv-training
	.venv-training/bin/python $(INSTALL) $(TORCH)
	ORTDATA_RUNTIME=onnxruntime-training-cpu .venv-training/bin/python $(INSTALL) -e ".[test]"
	touch $@

examples/web/node_modules: examples/web/package.json
	npm install --prefix examples/web
	touch $@
