import argparse

import torch


def parse_args(extra_args_provider=None, ignore_unknown_args=False):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--tokenizer-type", choices=["GPT2BPETokenizer", "NullTokenizer"])
    for flag in ("--tensor-model-parallel", "--pipeline-model-parallel", "--micro-batch"):
        parser.add_argument(f"{flag}-size", type=int, default=1)
    for flag in ("--tokenizer-model", "--load", "--pretrained-checkpoint"):
        parser.add_argument(flag)
    for flag in ("--data-path", "--train-data-path", "--valid-data-path"):
        parser.add_argument(flag, nargs="*")
    for flag in ("--mock-data", "--sft", "--legacy-tokenizer"):
        parser.add_argument(flag, action="store_true")
    args = (extra_args_provider(parser) if extra_args_provider else parser).parse_args()
    args.rank = torch.distributed.get_rank()
    return args
