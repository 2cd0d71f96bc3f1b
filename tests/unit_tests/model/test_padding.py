import math
from itertools import product

import pytest
import torch

from megatok import build_tokenizer
from megatok.errors import ConfigError
from megatok.model import join_shards, mask_padding_logits, pad_rows, take_shard
from tests.distributed import run_ranks

HIDDEN = 8


def layout_of(vocab_size, ranks=1, multiple=128):
    return build_tokenizer(
        {
            "tokenizer_type": "NullTokenizer",
            "megatron_compat": "core",
            "vocab_size": vocab_size,
            "tensor_model_parallel_size": ranks,
            "make_vocab_size_divisible_by": multiple,
        }
    ).layout


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def shards_of(weight, layout):
    return [take_shard(weight, layout, rank) for rank in range(layout.tensor_parallel_size)]


def test_a_change_of_plan_never_moves_a_real_row():
    sizes, weight = {1: 1152, 2: 1280, 4: 1536, 8: 2048}, random(1100, HIDDEN)
    for before, after in product(sizes, sizes):
        old, new = layout_of(1100, before), layout_of(1100, after)
        padded = pad_rows(pad_rows(weight, old), new)
        assert len(padded) == sizes[after]
        assert torch.equal(padded[:1100], weight)

        shards = shards_of(join_shards(shards_of(weight, old), old), new)
        rows = sizes[after] // after
        assert all(torch.equal(shards[i // rows][i % rows], weight[i]) for i in range(0, 1100, 7))
        assert torch.equal(join_shards(shards, new), weight)


@pytest.mark.parametrize("shape", [(1120, HIDDEN), (1120,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_export_gives_a_source_models_spare_rows_back(shape, dtype):
    source, layout = random(*shape).to(dtype), layout_of(1100, 4)
    shards = shards_of(source, layout)
    assert sum(map(len, shards)) == 1536
    assert torch.equal(torch.cat(shards), pad_rows(source, layout))
    exported = join_shards(shards, layout, rows=1120)
    assert exported.dtype == dtype
    assert torch.equal(exported, source)
    assert len(join_shards(shards, layout, rows=2000)) == 2000


def test_new_padding_never_outranks_the_real_tokens():
    head, hidden = random(1100, HIDDEN) - 10, torch.ones(HIDDEN)  # every logit is far below 0
    assert (pad_rows(head, layout_of(1100, 8)) @ hidden).argmax() == (head @ hidden).argmax()


def test_results_own_their_memory():
    weight, layout = torch.nn.Parameter(random(1280, HIDDEN)), layout_of(1100, 2)
    for result in (pad_rows(weight, layout), *shards_of(weight, layout)):
        assert result.untyped_storage().data_ptr() != weight.untyped_storage().data_ptr()
        assert result.untyped_storage().nbytes() == result.numel() * 4  # what torch.save writes


def test_shapes_that_would_lose_or_misplace_a_token_are_refused():
    layout = layout_of(1100, 2)
    shards = shards_of(random(1100, HIDDEN), layout)
    with pytest.raises(ConfigError, match="grow_embeddings"):
        pad_rows(random(1099, HIDDEN), layout)
    with pytest.raises(ConfigError, match="full tensor"):
        take_shard(shards[0], layout, 0)
    with pytest.raises(ConfigError, match="no rank 2"):
        take_shard(random(1100, HIDDEN), layout, 2)
    with pytest.raises(ConfigError, match="has 2 of 640"):
        join_shards(shards[:1], layout)
    with pytest.raises(ConfigError, match="cut off real tokens"):
        join_shards(shards, layout, rows=1099)
    with pytest.raises(ConfigError, match="Give tp_rank"):
        mask_padding_logits(random(3, 640), layout)
    with pytest.raises(ConfigError, match="Expected 640"):
        mask_padding_logits(random(3, 1280), layout, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_padding_is_never_sampled(dtype):
    layout = layout_of(5, 4, multiple=2)
    logits = torch.tensor([0.0] * 5 + [50.0] * 3, dtype=dtype)
    masked = mask_padding_logits(logits, layout)
    for temperature in (0.1, 1, 10):
        chances = torch.softmax(masked.float() / temperature, -1)
        assert chances.tolist() == pytest.approx([0.2] * 5 + [0] * 3, abs=0, rel=1e-6)
    assert logits[-1] == 50
    by_rank = [mask_padding_logits(part, layout, rank) for rank, part in enumerate(logits.chunk(4))]
    assert torch.equal(torch.cat(by_rank), masked)


def _in_megatron(rank, ranks, weight, ids, labels):
    from megatron.core import ModelParallelConfig, parallel_state
    from megatron.core.tensor_parallel import VocabParallelEmbedding, vocab_parallel_cross_entropy

    parallel_state.initialize_model_parallel(ranks)
    layout = layout_of(len(weight), ranks)
    config = ModelParallelConfig(tensor_model_parallel_size=ranks, use_cpu_initialization=True)
    table = VocabParallelEmbedding(
        layout.padded_size, HIDDEN, init_method=torch.nn.init.normal_, config=config
    )
    assert layout.shard(rank) == range(table.vocab_start_index, table.vocab_end_index)
    table.weight.data.copy_(take_shard(weight, layout, rank))

    hidden = table(ids).detach()
    logits = hidden @ table.weight.T
    unmasked = vocab_parallel_cross_entropy(logits.detach().clone(), labels)
    loss = vocab_parallel_cross_entropy(mask_padding_logits(logits, layout, rank), labels)
    loss.sum().backward()

    five_of_eight = layout_of(5, ranks, multiple=8 // ranks)
    zeros = mask_padding_logits(torch.zeros(5, 1, 8 // ranks), five_of_eight, rank)
    uniform = vocab_parallel_cross_entropy(zeros, torch.arange(5)[:, None])
    return hidden, loss.detach(), unmasked, table.weight.grad, uniform


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_megatrons_sharded_loss_equals_torchs_on_the_unpadded_vocabulary(ranks):
    weight = (random(1100, HIDDEN) / 4).requires_grad_()
    ids = torch.tensor([[0, 383], [384, 639], [640, 768], [1098, 1099]])  # the shards' edges
    labels = ids.flip(0)
    logits = weight[ids].detach() @ weight.T
    expected = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    expected.sum().backward()

    results = run_ranks(_in_megatron, ranks, ranks, weight.detach(), ids, labels)
    for hidden, loss, unmasked, _, uniform in results:
        assert torch.equal(hidden, weight[ids])
        torch.testing.assert_close(loss, expected.detach())
        assert (unmasked > expected + 0.01).all()
        torch.testing.assert_close(uniform, torch.full((5, 1), math.log(5)))
    gradient = torch.cat([result[3] for result in results])
    torch.testing.assert_close(gradient[:1100], weight.grad)
    assert not gradient[1100:].any()
