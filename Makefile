PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
# The core environment has the newest torch and NumPy; the peers' has the newest that they accept.
VENV ?= .venv
CORE := $(VENV)/core
PEERS := $(VENV)/peers
# SeaweedFS, the S3 server of the tests: the one on PATH, or else one from conda-forge.
WEED := $(or $(shell command -v weed),$(VENV)/weed/bin/weed)
PROTOS := $(wildcard proto/graphrecord/format/*.proto)
# Modules are compiled on first import, which is much faster than compiling all at installation.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-peers test-all lint proto wheel-check benchmark test-gpu benchmark-gpu

demo: $(CORE)/.installed
	$(CORE)/bin/graphrecord-convert fixtures/structures -o build/demo.tfrecord --overwrite
	$(CORE)/bin/graphrecord-verify build/demo.tfrecord
	$(CORE)/bin/python tools/demo.py build/demo.tfrecord

test: $(CORE)/.installed
	$(CORE)/bin/pytest -q -n 2 --dist worksteal

test-all: test test-slow test-peers

test-slow: $(CORE)/.installed
	$(CORE)/bin/pytest -q -n 2 --dist loadfile tests/slow

# Compares with TensorFlow, PyG and others, and reads real files from ../shared/data.
test-peers: $(PEERS)/.installed $(WEED)
	PATH="$(abspath $(dir $(WEED))):$$PATH" $(PEERS)/bin/pytest -q -n 2 --dist worksteal tests/peers

lint: $(PEERS)/.installed
	$(PEERS)/bin/ruff check
	$(PEERS)/bin/ruff format --check
	$(PEERS)/bin/mypy
	$(PEERS)/bin/lint-imports
	rm -rf build/proto && mkdir -p build/proto
	$(PEERS)/bin/protoc -Iproto --python_out=build/proto --pyi_out=build/proto $(PROTOS)
	cd build/proto && for file in graphrecord/format/*; do cmp $$file ../../$$file || exit; done

proto: $(PEERS)/.installed
	$(PEERS)/bin/protoc -Iproto --python_out=. --pyi_out=. $(PROTOS)

wheel-check: $(CORE)/.installed
	bash tools/check_install.sh $(CORE)/bin/python

benchmark: $(PEERS)/.installed $(WEED)
	PATH="$(abspath $(dir $(WEED))):$$PATH" $(PEERS)/bin/python -m tools.benchmark

test-gpu: $(PEERS)/.installed
	$(PEERS)/bin/pytest -q tests/gpu

benchmark-gpu: $(PEERS)/.installed
	$(PEERS)/bin/python -m tools.benchmark.gpu

$(VENV)/weed/bin/weed:
	micromamba create --yes --quiet --override-channels --channel conda-forge \
		--prefix $(abspath $(VENV))/weed seaweedfs

$(CORE)/bin/python $(PEERS)/bin/python: %/bin/python:
	@$(PYTHON) --version 2>/dev/null | grep -qF "Python $(PYTHON_VERSION)." || { \
		echo "$(PYTHON) is not Python $(PYTHON_VERSION). Install Python $(PYTHON_VERSION)," \
			"or run make with PYTHON=/path/to/python$(PYTHON_VERSION)." >&2; exit 1; }
	$(PYTHON) -m venv $*

$(CORE)/.installed: pyproject.toml | $(CORE)/bin/python
	$(CORE)/bin/python -m pip install --quiet --no-compile -e ".[test]"
	touch $@

# One resolution for all extras, or LitData's boto3 would be too new for s3fs.
# DGL's wheel is tagged for Python 3.11 but runs on later ones; see docs/libraries.md.
$(PEERS)/.installed: pyproject.toml | $(PEERS)/bin/python
	$(PEERS)/bin/python -m pip install --quiet --no-compile -e ".[test,peers,benchmark,lint]"
	$(PEERS)/bin/python -m pip install --quiet --no-compile --no-deps --upgrade --python-version 3.11 \
		--target $(PEERS)/lib/python$(PYTHON_VERSION)/site-packages dgl==1.1.3
	touch $@
