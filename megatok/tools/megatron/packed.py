"""What each Megatron needs, to train on packed rows of conversations."""

from argparse import Namespace

from megatok.errors import ConfigError
from megatok.tools.megatron.installation import megatron_version


def prepare_arguments(args: Namespace) -> None:
    # Packed rows have no attention mask, and the other tensor-parallel ranks would wait for one.
    if getattr(args, "sft", False) and megatron_version() >= (0, 16):
        args.create_attention_mask_in_dataloader = False


def check_support(args: Namespace) -> None:
    """Refuse a job that would hang on packed rows, or let their samples attend to each other."""
    version = megatron_version()
    subject = f"Megatron {version[0]}.{version[1]}"
    if version < (0, 16):
        raise ConfigError(
            f"{subject} does not keep the samples of a packed row apart. Upgrade it, or give --sft "
            "the conversations as JSON Lines."
        )
    limits: dict[str, int] = {}
    if version < (0, 17):
        limits |= {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 2}
    if version < (0, 19):
        limits |= {"micro_batch_size": 1}
    for option, most in limits.items():
        if getattr(args, option) > most:
            raise ConfigError(
                f"{subject} cannot train on packed rows with --{option.replace('_', '-')} above "
                f"{most}. Lower it, or upgrade Megatron to 0.19 or later."
            )
    # Megatron lays the rows of a micro-batch end to end, but its next stage expects them stacked.
    if args.pipeline_model_parallel_size > 1 and args.micro_batch_size > 1:
        raise ConfigError(
            "Megatron passes only one packed row at a time between pipeline stages. Set "
            "--micro-batch-size 1; a longer --seq-length packs more samples into the row."
        )
    if getattr(args, "dataloader_fast_cache_load", False):
        raise ConfigError("Packed rows cannot load fast. Drop --dataloader-fast-cache-load.")
