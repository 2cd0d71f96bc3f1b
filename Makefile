PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MEGATRON := .venv-megatron
CORPUS ?= out/benchmark-corpus
BENCHMARKS := $(foreach each,web preprocess families features verbs subsets many_parts conversations \
	vocabularies rows,"$(each) $(CORPUS)") single_call motion small_vocabularies \
	"chart $(CORPUS) docs/speed.svg"

# Most of what is installed is never imported, so Python compiles what is, once.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick lint test-install test-megatron benchmark

demo: $(VENV)/.plain
	$(BIN)/megatok preprocess --input examples/corpus.jsonl --output-prefix out/demo \
		--tokenizer-type ByteLevelTokenizer --append-eod
	@echo
	$(BIN)/megatok inspect out/demo_text_document --tokenizer-type ByteLevelTokenizer

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile

# The files in tests/quick.txt. With the Hub and its cache out of reach, one that downloads fails.
test-quick: $(VENV)/.dev
	HF_HUB_OFFLINE=1 HF_HUB_CACHE=out/no-models $(BIN)/python -m pytest -q @tests/quick.txt

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The wheel in a new environment, doing the main job.
test-install:
	sh scripts/check_wheel.sh $(PYTHON)

# Whole jobs on the newest megatron-core, or on the checkout in MEGATRON_LM. Needs micromamba.
test-megatron: $(MEGATRON)/.megatok
	$(MEGATRON)/bin/python -m pytest -q tests/megatron_lm

# Every figure of docs/benchmarks.md, and the chart. A missed limit fails it, once all have run.
benchmark: $(VENV)/.benchmarks $(CORPUS)/code.jsonl
	@status=0; for each in $(BENCHMARKS); do \
		printf '\n# %s\n\n' "$$each"; $(BIN)/python -m benchmarks.$$each || status=1; \
	done; exit $$status

$(CORPUS)/code.jsonl:
	$(PYTHON) benchmarks/make_corpus.py $(CORPUS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.plain: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

# torch goes first and pinned, or the first package that wants it would pick the newest.
# Of qwen-agent, only the vocabulary file is read.
$(VENV)/.dev $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(INSTALL) torch==2.13.0
	$(INSTALL) --no-deps qwen-agent==0.0.34
	$(INSTALL) -e ".[$*]"
	touch $@

$(MEGATRON)/.libraries: tests/megatron_lm/setup.sh
	sh $<
	touch $@

$(MEGATRON)/.megatok: pyproject.toml $(MEGATRON)/.libraries
	$(MEGATRON)/bin/python -m pip install --quiet --no-compile -e .
	touch $@
