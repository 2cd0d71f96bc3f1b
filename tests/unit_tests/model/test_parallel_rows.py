"""Growing, training and saving rows on megatron-core's vocabulary-parallel layers."""

import pytest
import torch
from torch import nn

from megatok.errors import ConfigError
from megatok.model import grow_embeddings, load_adapter, save_adapter, train_only_rows
from megatok.tokenizer.core.layout import Padding
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.null import NullTokenizer
from tests.distributed import run_ranks

ROWS, HIDDEN = 10, 4
IDS = torch.arange(ROWS)[:, None]
LABELS = IDS.roll(3)
# At two ranks, the new rows leave the first rank none; the other choice gives each some.
CASES = [(tied, chosen) for tied in (True, False) for chosen in ([8, 9], [1, 8, 9])]


def two_more_tokens():
    tok = ExtendedTokenizer(NullTokenizer(vocab_size=8, eod=0), tokens=["<a>", "<b>"])
    tok.note(padding=Padding(multiple=1))
    return tok


def start_values():
    return torch.randn(2, ROWS, HIDDEN, generator=torch.Generator().manual_seed(0))


class Parallel(nn.Module):
    """The two ends of Megatron's GPTModel, under its names and called as it calls them."""

    def __init__(self, rank, ranks, tied):
        from megatron.core import ModelParallelConfig, tensor_parallel

        super().__init__()
        config = ModelParallelConfig(tensor_model_parallel_size=ranks, use_cpu_initialization=True)
        shared = {"config": config, "init_method": nn.init.normal_}
        self.word_embeddings = tensor_parallel.VocabParallelEmbedding(ROWS, HIDDEN, **shared)
        self.output_layer = tensor_parallel.ColumnParallelLinear(
            HIDDEN, ROWS, bias=False, skip_weight_param_allocation=tied, **shared
        )
        self.tied = tied
        for weight, values in zip(self.parameters(), start_values(), strict=False):
            weight.data.copy_(values.chunk(ranks)[rank])

    def forward(self):
        from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

        weight = self.word_embeddings.weight if self.tied else None
        logits, _ = self.output_layer(self.word_embeddings(IDS), weight=weight)
        return vocab_parallel_cross_entropy(logits, LABELS).mean()

    def tables(self):
        return [values.clone() for name, values in self.state_dict().items() if "weight" in name]


def three_steps(parameters, loss):
    optimizer = torch.optim.AdamW(parameters, lr=0.05, weight_decay=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def _on_rank(rank, ranks, folder):
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(ranks)
    results = []
    for number, (tied, chosen) in enumerate(CASES):
        model, fresh = Parallel(rank, ranks, tied), Parallel(rank, ranks, tied)
        grow_embeddings(model, two_more_tokens())
        train_only_rows(model, chosen)
        three_steps(model.parameters(), model)
        save_adapter(model, folder / str(number))
        load_adapter(fresh, folder / str(number))
        assert all(map(torch.equal, model.tables(), fresh.tables()))
        results.append(model.tables())

    with pytest.raises(ConfigError, match="padded_vocab_size of at least 128"):
        grow_embeddings(model, NullTokenizer(vocab_size=11, eod=0))
    model.word_embeddings.weight.shared_embedding = True  # as Megatron marks a tie across stages
    with pytest.raises(ConfigError, match="pipeline stage"):
        train_only_rows(model, [9])
    return results


def plain_layers(tied):
    return [nn.Embedding.from_pretrained(values) for values in start_values()[: 1 if tied else 2]]


def by_plain_torch(tied, chosen):
    """The tables after the same steps, written out with the chosen rows as parameters."""
    layers = plain_layers(tied)
    grow_embeddings(layers, two_more_tokens())
    rows = [nn.Parameter(layer.weight[chosen]) for layer in layers]

    def tables():
        pairs = zip(layers, rows, strict=True)
        return [layer.weight.index_copy(0, torch.tensor(chosen), own) for layer, own in pairs]

    def loss():
        logits = tables()[0][IDS[:, 0]] @ tables()[-1].T
        return nn.functional.cross_entropy(logits, LABELS[:, 0])

    three_steps(rows, loss)
    return [table.detach() for table in tables()]


@pytest.mark.parametrize("ranks", [1, 2])
def test_chosen_rows_learn_as_in_plain_torch_and_the_others_stay_bit_identical(ranks, tmp_path):
    by_rank = run_ranks(_on_rank, ranks, ranks, tmp_path)
    for number, (tied, chosen) in enumerate(CASES):
        shards = zip(*(results[number] for results in by_rank), strict=True)
        tables = list(map(torch.cat, shards))
        torch.testing.assert_close(tables, by_plain_torch(tied, chosen))
        for table, start in zip(tables, start_values(), strict=False):
            assert (table != start).any(1).nonzero().flatten().tolist() == chosen

        unsharded = load_adapter(plain_layers(tied), tmp_path / str(number))
        assert all(map(torch.equal, tables, [layer.weight for layer in unsharded]))
