"""Starts up in the order of Megatron-LM 0.16's pretrain_gpt.py, and keeps what it was given.

No wheel for Python 3.11 holds `megatron.training`, so the folder beside this script stands in for
it. `megatron.core` is the real one. tests/megatron_lm runs the newest Megatron whole.
"""

from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import (
    GPTDataset,
    GPTDatasetConfig,
    MockGPTDataset,
    MockGPTLowLevelDataset,
)
from megatron.core.tokenizers.text.utils.build_tokenizer import build_tokenizer
from megatron.training import initialize
from megatron.training.utils import get_blend_and_blend_per_split


def add_own_flag(parser):
    parser.add_argument("--special-tokens", nargs="*", default=[])
    return parser


if __name__ == "__main__":
    args = initialize.initialize_megatron(add_own_flag, {"tokenizer_type": "GPT2BPETokenizer"})
    blend, blend_per_split = get_blend_and_blend_per_split(args)
    config = GPTDatasetConfig(
        tokenizer=build_tokenizer(args),
        blend=blend,
        blend_per_split=blend_per_split,
        split=None if blend_per_split else "1,0,0",
        random_seed=1,
        sequence_length=32,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    MockGPTLowLevelDataset.size = 100  # its 100,000 documents take seconds to index
    kind = MockGPTDataset if args.mock_data else GPTDataset
    train = BlendedMegatronDatasetBuilder(kind, [4, 4, 0], lambda: True, config).build()[0]
    initialize.JOB.update(args=args, dataset_tokenizer=config.tokenizer, train=train)
