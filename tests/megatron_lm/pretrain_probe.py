"""Starts up as pretrain_gpt.py does, as far as a CPU allows, and reports what Megatron was given.

It knows nothing of megatok: every step is Megatron's own.
"""

import json
from pathlib import Path

import torch
from megatron.core import parallel_state
from megatron.training import arguments, get_tokenizer
from megatron.training.argument_utils import (
    gpt_config_from_args,
    gpt_data_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.checkpointing import save_tokenizer_assets
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from megatron.training.initialize import initialize_megatron


def add_report_flag(parser):
    parser.add_argument("--report", type=Path, required=True)
    return parser


def main():
    arguments.get_device_arch_version = lambda: 10  # asks the GPU
    args = arguments.parse_and_validate_args(
        extra_args_provider=add_report_flag, args_defaults={"tokenizer_type": "GPT2BPETokenizer"}
    )
    config = pretrain_cfg_container_from_args(
        args, gpt_config_from_args(args), data_cfg=gpt_data_config_from_args(args)
    )
    set_run_config(config)
    initialize_megatron(
        allow_no_cuda=True, training=True, skip_random_seed=True, skip_dependency_compilation=True
    )
    parallel_state.initialize_model_parallel(args.tensor_model_parallel_size)  # skipped on a CPU

    tokenizer = get_tokenizer()
    train, _, _ = build_gpt_datasets([8, 0, 0])
    save_tokenizer_assets(tokenizer, config.tokenizer, str(args.report), raise_on_error=True)
    report = {
        "fingerprint": tokenizer.unique_identifiers.get("fingerprint"),
        "ids": tokenizer.tokenize("1 2"),
        "model_vocab_size": config.model.vocab_size,
        "last_id_decodes_to": tokenizer.detokenize([config.model.vocab_size - 1]),
        "datasets_share_it": config.data.dataset.tokenizer is tokenizer,
    }
    if train is not None:
        report["dataset"] = type(train).__name__
        report["samples"] = [
            {name: torch.as_tensor(value).tolist() for name, value in train[index].items()}
            for index in range(8)
        ]
    args.report.mkdir(exist_ok=True)
    (args.report / f"{args.rank}.json").write_text(json.dumps(report))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
