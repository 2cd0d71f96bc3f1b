"""From text to a tiny GPT, with its vocabulary sharded over the ranks. On CPUs or on GPUs:

torchrun --nproc-per-node 2 examples/train_tiny_gpt.py
"""

import argparse
import contextlib
import os
import warnings
from pathlib import Path

import torch

import megatok
from megatok.data import preprocess
from megatok.model import join_shards, mask_padding_logits

with warnings.catch_warnings(action="ignore"):  # about GPU libraries that this model does not use
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

SEQUENCE_LENGTH, BATCH_SIZE, SEED = 40, 16, 0


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a tiny GPT with tensor parallelism.")
    parser.add_argument("--input", default=Path(__file__).with_name("corpus.jsonl"))
    parser.add_argument("--output", type=Path, default=Path("out/tiny_gpt"))
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--prompt", default="The harbour was")
    args = megatok.add_tokenizer_args(parser).parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error(f"start it with torchrun --nproc-per-node 2 {parser.prog}")
    if args.tokenizer_type is None and args.tokenizer_model is None:
        args.tokenizer_type = "ByteLevelTokenizer"
    args.tensor_model_parallel_size = int(os.environ["WORLD_SIZE"])
    return args


def join_ranks(ranks: int) -> torch.device:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    torch.distributed.init_process_group("nccl" if on_gpus else "gloo")
    parallel_state.initialize_model_parallel(ranks)
    torch.manual_seed(SEED)
    if on_gpus:
        tensor_parallel.model_parallel_cuda_manual_seed(SEED)
    else:  # the two places where Megatron's model assumes a GPU
        torch.cuda.current_device = lambda: "cpu"
        tensor_parallel.get_cuda_rng_tracker().fork = contextlib.nullcontext
    return device


def build_batches(args: argparse.Namespace, tok: megatok.Tokenizer) -> torch.utils.data.DataLoader:
    if torch.distributed.get_rank() == 0:
        preprocess([args.input], args.output / "corpus", tok, append_eod=True, workers=1)
    torch.distributed.barrier()
    config = GPTDatasetConfig(
        tokenizer=tok,
        blend=([str(args.output / "corpus_text_document")], None),
        split="1,0,0",
        sequence_length=SEQUENCE_LENGTH,
        random_seed=SEED,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    sizes = [args.steps * BATCH_SIZE, 0, 0]
    train, _, _ = BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()
    return torch.utils.data.DataLoader(train, BATCH_SIZE, sampler=range(sizes[0]))


def build_model(tok: megatok.Tokenizer) -> GPTModel:
    layout, tp_rank = tok.layout, parallel_state.get_tensor_model_parallel_rank()
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        init_method_std=0.04,
        hidden_dropout=0,
        attention_dropout=0,
        tensor_model_parallel_size=layout.tensor_parallel_size,
        use_cpu_initialization=True,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        vocab_size=layout.padded_size,
        max_sequence_length=SEQUENCE_LENGTH,
    )
    # From here on, padding ids take no part in the loss and cannot be sampled.
    model.output_layer.register_forward_hook(
        lambda _layer, _input, out: (mask_padding_logits(out[0], layout, tp_rank), out[1])
    )
    return model


def train(model: GPTModel, batches: torch.utils.data.DataLoader, device: torch.device) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, batch in enumerate(batches, start=1):
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        inputs = batch["tokens"], batch["position_ids"], batch["attention_mask"]
        losses = model(*inputs, labels=batch["labels"])
        loss = (losses * batch["loss_mask"]).sum() / batch["loss_mask"].sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, len(batches)) or step % 50 == 0:
            say(f"step {step:4}  loss {loss.item():.3f}")


@torch.no_grad()
def complete(model: GPTModel, tok: megatok.Tokenizer, prompt: str, device: torch.device) -> str:
    ids = tok.tokenize(prompt)
    while 0 < len(ids) < SEQUENCE_LENGTH and ids[-1] != tok.eod:
        positions = torch.arange(len(ids), device=device)
        future = positions[None, :] > positions[:, None]
        shard = model(torch.tensor([ids], device=device), positions[None], future[None, None])
        ids.append(torch.cat(from_all_ranks(shard[0, -1])).argmax().item())
    return tok.detokenize(ids, skip_special_tokens=True)


def from_all_ranks(shard: torch.Tensor) -> list[torch.Tensor]:
    shards = [torch.empty_like(shard) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(shards, shard.detach().contiguous())
    return shards


def say(line: str) -> None:
    if torch.distributed.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    warnings.filterwarnings("ignore", module="megatron")
    args = parse_args()
    device = join_ranks(args.tensor_model_parallel_size)
    tok = megatok.build_on_all_ranks(args)
    shards = [tok.layout.shard(rank) for rank in range(args.tensor_model_parallel_size)]
    say(f"{tok!r}, padded to {tok.layout.padded_size}, in the shards {shards}")

    batches = build_batches(args, tok)
    model = build_model(tok).to(device)
    train(model, batches, device)
    say(f"completion: {complete(model.eval(), tok, args.prompt, device)!r}")

    embedding = join_shards(from_all_ranks(model.embedding.word_embeddings.weight), tok.layout)
    say(f"embedding without padding: {tuple(embedding.shape)}")
    torch.distributed.barrier()  # so that no rank leaves while another is still in a collective
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
