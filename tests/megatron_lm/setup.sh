#!/bin/sh
# Builds .venv-megatron: Python 3.12, a CPU PyTorch and the newest megatron-core. Needs micromamba.
set -eu
cd "$(dirname "$0")/../.."
env=.venv-megatron

if [ ! -x "$env/bin/python" ]; then
    micromamba create --yes --quiet --prefix "$PWD/$env" --override-channels -c conda-forge \
        python=3.12 pytorch-cpu=2.13 pip
fi
# megatron-core imports triton without declaring it, and its SFTDataset reads with datasets.
"$env/bin/python" -m pip install --quiet --upgrade megatron-core triton omegaconf datasets \
    hypothesis llama-models mistral-common pytest pytest-timeout -e .
