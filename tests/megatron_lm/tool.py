"""Tokenizes as Megatron-LM's tools do: with a parser of its own, and in a worker process."""

import argparse
import multiprocessing

from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer


def tokenize(args):
    return build_tokenizer(args).tokenize(args.text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--tokenizer-type", choices=["GPT2BPETokenizer"], required=True)
    parser.add_argument("--text")
    arguments = parser.parse_args()
    with multiprocessing.Pool(1) as pool:
        print("ids:", pool.apply(tokenize, [arguments]))
