PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CORPUS ?= out/corpus

# Most of what is installed is never imported, so Python compiles what is, once.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-install test-megatron benchmark

demo: $(VENV)/.plain
	$(BIN)/megatok preprocess --input examples/corpus.jsonl --output-prefix out/demo \
		--tokenizer-type ByteLevelTokenizer --append-eod
	@echo
	$(BIN)/megatok inspect out/demo_text_document --tokenizer-type ByteLevelTokenizer

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The wheel in a new environment, doing the main job.
test-install:
	sh scripts/check_wheel.sh $(PYTHON)

# The launcher against the newest megatron-core. Needs micromamba.
test-megatron:
	sh tests/megatron_lm/setup.sh
	.venv-megatron/bin/python -m pytest -q tests/megatron_lm

benchmark: $(VENV)/.benchmarks $(CORPUS)/code.jsonl
	$(BIN)/python -m benchmarks.preprocess $(CORPUS)

$(CORPUS)/code.jsonl:
	$(PYTHON) benchmarks/make_corpus.py $(CORPUS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.plain: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

# torch goes first and pinned, or the first package that wants it would pick the newest.
$(VENV)/.dev $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(INSTALL) torch==2.13.0
	$(INSTALL) -e ".[$*]"
	touch $@
