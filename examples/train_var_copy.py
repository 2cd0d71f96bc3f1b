"""Train a tiny transformer on var-copy, on a CPU, and score it on batches that it has not seen."""

import argparse

import torch
from torch import nn

from megatok.recipes import synthetic


class TinyTransformer(nn.Module):
    def __init__(self, vocab_size: int, length: int, width: int = 32) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        hidden = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        future = nn.Transformer.generate_square_subsequent_mask(hidden.shape[1])
        for layer in self.layers:
            hidden = layer(hidden, future, is_causal=True)
        return self.head(hidden)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(
        train_task="var-copy",
        num_vocab=26,
        num_numbers=2,
        p=0.2,
        sequence_length=18,
        min_train_length=16,
        max_train_length=16,
        train_batch_size=32,
        eval_batch_size=100,
        num_examples=10,
    )
    args = parser.parse_args()
    synthetic.force_args(args)
    tokenizer = synthetic.get_tokenizer(args)
    train = synthetic.get_train_dataset(args, tokenizer, strings=False)
    unseen = synthetic.get_eval_dataset(args, tokenizer, 10, 16, strings=False)

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the tensors are too small to gain from more
    model = TinyTransformer(len(tokenizer), args.sequence_length)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=args.steps)
    for _, batch in zip(range(args.steps), train.stream(), strict=False):
        # Output i is scored against label i. Nothing is shifted.
        loss = nn.functional.cross_entropy(model(batch).flatten(0, 1), batch["labels"].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    with torch.no_grad():
        scores = [synthetic.accuracy(model(batch), batch) for batch in unseen]
    total = sum(scores, synthetic.Accuracy())
    labels = torch.cat([batch["output_ids"][batch["mask"] == 1] for batch in unseen])
    print(f"per token: {total.per_token:.1%} of {total.tokens:,} labels")
    print(f"per sequence: {total.per_sequence:.1%} of {total.sequences:,} samples")
    print(f"always the commonest label: {labels.bincount().max() / len(labels):.1%}")


if __name__ == "__main__":
    main()
