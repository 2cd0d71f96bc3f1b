"""Calls the functions in a checkout that read a tokenizer, and prints what they give.

Libraries that those modules import, but that these functions do not use, are mocked.
"""

import os
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

from megatron.training import arguments, get_tokenizer, global_vars


def mock(*modules):
    sys.modules.update({name: MagicMock() for name in modules})


def rl(args):
    mock("wandb", "wandb.sdk", "torch.utils.tensorboard", "openai", "fastapi", "uvicorn", "httpx")
    from megatron.rl.agent.api import TokenRollout
    from megatron.rl.rl_utils import prepare_trajectories

    turn = {"trajectory": [get_tokenizer().tokenize("Hi there")], "logprobs": [[0.0]]}
    rollout = TokenRollout.model_construct(**turn, generation_mask=[[False, True]], env_id="hi")
    return prepare_trajectories([rollout], get_tokenizer(), 4, skip_bos_token=True)[0].tolist()


def bert_embedding(args):
    mock("h5py", "pretrain_bert")
    from tools.bert_embedding.dataset import BertEmbeddingDataset
    from tools.bert_embedding.embed import collate_batch

    samples = BertEmbeddingDataset([{"text": "Hi there"}, {"text": ""}], 8)
    return collate_batch([samples[0], samples[1]])["text"].tolist()


def multimodal(args):
    mock("config", "layer_specs")
    from examples.multimodal.model import _get_tile_tags

    options = SimpleNamespace(**vars(args), use_tile_tags=True, max_num_tiles=2)
    return _get_tile_tags(options, get_tokenizer())[0]


def add_flag(parser):
    parser.add_argument("--consumer")
    return parser


if __name__ == "__main__":
    sys.path.insert(0, os.environ["MEGATRON_LM"])
    if sys.argv[1] == "--mmdata":
        mock("torchvision", "torchvision.transforms")
        del sys.argv[:2]
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        args = arguments.parse_args(add_flag)
        global_vars.set_args(args)
        global_vars.rebuild_tokenizer(args)
        print("result:", globals()[args.consumer](args))
