"""GPT pretraining and fine-tuning on the newest megatron-core, whose wheel has no script.

It knows nothing of megatok, and takes the flags of Megatron-LM's pretrain_gpt.py.
"""

from functools import partial

from megatron.core import mpu
from megatron.core.enums import ModelType
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.utils import flatten_batch_for_packed_sequences, get_batch_on_this_tp_rank
from megatron.training import argument_utils, get_args, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss


def next_batch(batches):
    """The first tensor-parallel rank reads a batch, and sends it to the others."""
    args, tp_rank = get_args(), mpu.get_tensor_model_parallel_rank()
    batch = get_batch_on_this_tp_rank(
        {"attention_mask": None, **next(batches)} if tp_rank == 0 else {},
        has_cu_seqlens=args.sft,
        dynamic_cp=False,
        create_attention_mask_in_dataloader=args.create_attention_mask_in_dataloader,
        broadcast_src_rank=mpu.get_tensor_model_parallel_src_rank(),
        broadcast_group=mpu.get_tensor_model_parallel_group(),
        cp_size=1,
        tp_rank=tp_rank,
        micro_batch_size=args.micro_batch_size,
        seq_length=args.seq_length,
        mtp_on_this_rank=False,
        pipeline_model_parallel_size=args.pipeline_model_parallel_size,
        is_pipeline_first_stage=mpu.is_pipeline_first_stage(),
        is_pipeline_last_stage=mpu.is_pipeline_last_stage(),
    )
    return flatten_batch_for_packed_sequences(batch)


def sample_edges(batch):
    edges, longest = batch["cu_seqlens"][0], int(batch["max_seqlen"])
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=edges,
        cu_seqlens_kv=edges,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )


def forward_step(batches, model):
    batch = next_batch(batches)
    losses = model(
        batch["tokens"],
        batch["position_ids"],
        batch["attention_mask"],
        labels=batch["labels"],
        packed_seq_params=sample_edges(batch) if get_args().sft else None,
    )
    return losses, partial(language_model_loss, batch["loss_mask"])


def datasets(sizes, vp_stage=None):
    return build_gpt_datasets(sizes, vp_stage)


if __name__ == "__main__":
    datasets.is_distributed = True  # every rank calls it
    args = parse_and_validate_args(args_defaults={"tokenizer_type": "GPT2BPETokenizer"})
    config = argument_utils.pretrain_cfg_container_from_args(
        args,
        argument_utils.gpt_config_from_args(args),
        data_cfg=argument_utils.gpt_data_config_from_args(args),
    )
    set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
