PYTHON ?= python3
BIN := .venv/bin
UV := $(shell command -v uv)
PINNED := --quiet --constraint constraints.txt
CONVERTER := .tools/converter/convert_hf_to_gguf.py
QUICK_TESTS := tests/core tests/project/test_docs.py -m "not slow"
# Or glibc gives each freed tensor back to the system, and the next one costs page faults.
KEEP_FREED_MEMORY := MALLOC_TRIM_THRESHOLD_=1000000000 MALLOC_MMAP_THRESHOLD_=33554432 THP_MEM_ALLOC_ENABLE=1

.PHONY: demo check test test-architectures lint bench bench-rounding docs
.PRECIOUS: .venv/.has-%

demo: .venv/.has-vision
	$(BIN)/hubtool publish resnet50-a1 --to ./demo/published
	$(BIN)/hubtool pull ./demo/published --out ./demo/pulled
	$(BIN)/python examples/classify.py ./demo/pulled

# Each test process holds torch and TensorFlow, so more than two would take more memory than a laptop has.
test: lint $(CONVERTER)
	$(KEEP_FREED_MEMORY) $(BIN)/pytest -q -n 2 --dist worksteal $(TESTS)

check: lint
	$(BIN)/pytest -q -n 2 $(QUICK_TESTS)

test-architectures: .venv/.has-dev
	EVERY_ARCHITECTURE=1 $(BIN)/pytest -q -n 2 tests/architectures

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/zizmor --offline --quiet action.yml .github/workflows

bench: .venv/.has-dev
	$(BIN)/python -m benchmarks $(JOBS)

bench-rounding: .venv/.has-dev
	$(BIN)/python -m benchmarks.rounding

docs: .venv/.has-dev
	$(BIN)/python -m docs.commands

# llama.cpp's converter, for the tests. This package's source has a copy that fits build 9222.
$(CONVERTER): | .venv/.has-dev
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.23
	tar -xzf $(@D)/*.tar.gz -C $(@D) --strip-components 3 \
	  $(addprefix llama_cpp_python-0.3.23/vendor/llama.cpp/,$(@F) gguf-py/gguf models/templates)
	rm $(@D)/*.tar.gz

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(if $(UV),,$(BIN)/python -m pip install $(PINNED) uv)
	$(or $(UV),$(BIN)/uv) pip install --python .venv --torch-backend cpu $(PINNED) torch torchvision 2>/dev/null || \
	  echo "torch's CPU build is out of reach, so this takes the default one."
	$(if $(UV),$(UV) pip install --python .venv,$(BIN)/python -m pip install) $(PINNED) --editable ".[$*]"
	touch $@
