#!/bin/sh
# Builds the sdist and from it the wheel, installs that in a new environment, and runs the main job.
# Usage, from the repository root: check_wheel.sh PYTHON
set -eu
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# From a copy, since an egg-info folder left in the checkout would hide missing package data.
mkdir "$scratch/source"
cp -R megatok LICENSE README.md pyproject.toml setup.py "$scratch/source"
cp examples/corpus.jsonl "$scratch"
"$1" -m venv "$scratch/venv"
cd "$scratch"
venv/bin/pip install --quiet --no-compile build
venv/bin/python -m build --outdir dist source >log 2>&1 || { cat log; exit 1; }
venv/bin/pip install --quiet --no-compile dist/*.whl
venv/bin/python -c 'import importlib.util as u, sys; sys.exit(u.find_spec("torch") and "got torch")'

tokenizer="--tokenizer-type HuggingFaceTokenizer --tokenizer-model openai-community/gpt2"
venv/bin/megatok preprocess --input corpus.jsonl --output-prefix web --append-eod $tokenizer >summary
cat summary
grep -q "^engine *gigatoken" summary
venv/bin/megatok verify web_text_document $tokenizer
