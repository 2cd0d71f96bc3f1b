from megatron.training.arguments import parse_args
from megatron.training.tokenizer import build_tokenizer

JOB = {}


def initialize_megatron(extra_args_provider, args_defaults):
    args = parse_args(extra_args_provider, False)
    for name, value in args_defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    JOB["tokenizer"] = build_tokenizer(args)
    _initialize_distributed()
    return args


def _initialize_distributed():
    """The tests have made the group already."""
