"""A job that starts from a checkpoint with fewer ids than its tokenizer has."""

import math
import random
import warnings

import pytest
import tokenizers
import torch
from torch.distributed import checkpoint as torch_checkpoint

from megatok import build_tokenizer
from megatok.vocabulary import extend, train_bpe
from tests.megatron_lm.inputs import BYTES, CORPUS, MOTION, TEXTS, as_flags, tokenize_text
from tests.megatron_lm.jobs import train

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
UNTIED = "--untie-embeddings-and-output-weights"
OLD, SIZE = build_tokenizer(BYTES).vocab_size, build_tokenizer(MOTION).vocab_size
USED_CODES = range(8)


def weights(checkpoints, iteration, name=EMBEDDING):
    reader = torch_checkpoint.FileSystemReader(checkpoints / f"iter_{iteration:07d}")
    entry = reader.read_metadata().state_dict_metadata[name]
    found = {name: torch.empty(entry.size, dtype=entry.properties.dtype)}
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        torch_checkpoint.load(found, storage_reader=reader)
    return found[name]


@pytest.fixture(scope="module")
def motion(tmp_path_factory):
    """The flags of a MotionTokenizer, and of data in which most tokens are a few of its codes."""
    draw = random.Random(0)
    clips = ["".join(f"<motion_{draw.choice(USED_CODES)}>" for _ in range(60)) for _ in TEXTS]
    texts = [
        f"{text[:10]}<MOT_BEGIN>{clip}<MOT_END>" for text, clip in zip(TEXTS, clips, strict=True)
    ]
    data = tokenize_text(
        tmp_path_factory.mktemp("motion") / "clips", build_tokenizer(MOTION), texts
    )
    return [*as_flags(MOTION), "--data-path", data]


@pytest.fixture(scope="module")
def untied_checkpoint(byte_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("untied")
    train(*as_flags(BYTES), "--data-path", byte_data, "--save", folder, UNTIED, "--bf16")
    return folder


def test_each_new_token_gets_its_own_row_at_any_parallel_size(untied_checkpoint, motion, tmp_path):
    # A step at rate 0 changes nothing, but copies the optimizer's fp32 weights into the model.
    flags = [*motion, "--pretrained-checkpoint", untied_checkpoint, UNTIED, "--bf16", "--lr", 0]
    train(*flags, "--save", tmp_path / "one", steps=1)
    train(*flags, "--save", tmp_path / "four", "--use-distributed-optimizer", steps=1, tp=2, pp=2)

    for name in (EMBEDDING, HEAD):
        before = weights(untied_checkpoint, 2, name)
        one, four = (weights(tmp_path / folder, 1, name) for folder in ("one", "four"))
        assert OLD < len(before) < SIZE <= len(one) < len(four)  # some fall on former padding
        assert torch.equal(one[:SIZE], four[:SIZE])
        assert torch.equal(one[:OLD], before[:OLD])
        new = one[OLD:SIZE]
        assert len(new.unique(dim=0)) == SIZE - OLD
        assert (one[OLD : len(before)] != before[OLD:]).any(dim=1).all()
        norms, old_norms = new.float().norm(dim=1), before[:OLD].float().norm(dim=1)
        assert old_norms.min() / 4 < norms.min() <= norms.max() <= old_norms.max()


def test_rows_start_from_their_text_and_no_other_weight_is_rounded(
    untied_checkpoint, byte_data, tmp_path
):
    flags = [*as_flags(BYTES), "--data-path", byte_data, UNTIED, "--bf16"]
    flags += ["--lr-decay-style", "linear", "--lr-decay-iters", 1]  # so the rate is 0 by now
    flags += ["--add-tokens", "ёж", "--add-special-tokens", "<tool>"]
    flags += ["--start-token", "<tool>", "call", "--load", untied_checkpoint, "--save", tmp_path]
    train(*flags, steps=3, tp=2)

    exact = "optimizer.state.fp32_param.{}".format
    for name in (EMBEDDING, HEAD):
        before, after = weights(untied_checkpoint, 2, name), weights(tmp_path, 3, name)
        means = [before[list(text.encode())].float().mean(0) for text in ("ёж", "call")]
        torch.testing.assert_close(after[OLD : OLD + 2], torch.stack(means).bfloat16())
    for name in map(exact, (EMBEDDING, HEAD, "embedding.position_embeddings.weight")):
        before = weights(untied_checkpoint, 2, name)[:OLD]
        assert not torch.equal(before, before.bfloat16().float())
        assert torch.equal(weights(tmp_path, 3, name)[:OLD], before)


def test_an_extension_s_rows_start_from_their_old_pieces_and_then_learn(tmp_path):
    def flags_of(name, tokenizer):
        tokenizer.save_pretrained(tmp_path / name)
        data = tokenize_text(tmp_path / f"{name}-data", tokenizer)
        return ["--tokenizer-model", tmp_path / name, "--data-path", data, UNTIED]

    base = train_bpe(CORPUS, vocab_size=300, workers=1).tokenizer
    larger = extend(base, CORPUS, new_tokens=100, workers=1).tokenizer  # past the padding, too
    train(*flags_of("base", base), "--save", tmp_path / "before")
    flags = [*flags_of("larger", larger), "--pretrained-checkpoint", tmp_path / "before"]
    train(*flags, "--lr", 0, "--save", tmp_path / "grown", steps=1, tp=2)
    train(*flags, "--train-only-new-rows", "--save", tmp_path / "trained", steps=1)

    model = tokenizers.Tokenizer.from_buffer(base.definition).model
    pieces = [[old.id for old in model.tokenize(larger.inv_vocab[new])] for new in range(300, 400)]
    # A mean that would repeat another row, as those of "aa" and of "ba" after "ab" do, is moved.
    shares = [{each: ids.count(each) / len(ids) for each in ids} for ids in pieces]
    repeats = [len(share) == 1 or share in shares[:at] for at, share in enumerate(shares)]
    for name in (EMBEDDING, HEAD):
        before = weights(tmp_path / "before", 2, name)
        grown, trained = (weights(tmp_path / folder, 1, name) for folder in ("grown", "trained"))
        assert torch.equal(grown[:300], before[:300])
        assert torch.equal(trained[:300], before[:300])
        means = torch.stack([before[ids].mean(0) for ids in pieces])
        is_mean = torch.isclose(grown[300:400], means, atol=1e-6).all(dim=1)
        assert (~is_mean).tolist() == repeats
        assert len(grown[:400].unique(dim=0)) == 400
        assert not torch.allclose(trained[300:400], grown[300:400])


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ([], {"tp": 2}),
        (["--bf16"], {"pp": 2}),
        (["--use-distributed-optimizer"], {"dp": 2}),
        (["--use-distributed-optimizer", "--bf16", "--overlap-grad-reduce"], {"dp": 2, "pp": 2}),
    ],
    ids=["fp32", "bf16-tied-across-stages", "distributed", "distributed-bf16-tied-across-stages"],
)
def test_only_the_new_rows_learn(flags, ranks, byte_checkpoint, motion, tmp_path):
    flags = [*flags, *motion, "--train-only-new-rows", "--weight-decay", 0.5, "--lr", 0.03]
    flags += ["--pretrained-checkpoint", byte_checkpoint, "--save-interval", 3]
    unbroken = train(*flags, "--save", tmp_path / "unbroken", steps=6, **ranks)
    assert unbroken.losses[6] < unbroken.losses[1] - 1

    # The checkpoint holds only the first stage's copy of a tied embedding. Had the last stage's
    # moved apart, or the new rows been made again, the resumed job would have other losses.
    (tmp_path / "unbroken" / "latest_checkpointed_iteration.txt").write_text("3")
    (tmp_path / "unbroken" / "latest_train_state.pt").unlink(missing_ok=True)
    resume = ["--load", tmp_path / "unbroken", "--save", tmp_path / "resumed"]
    resumed = train(*flags, *resume, steps=6, **ranks)
    assert resumed.losses == {step: unbroken.losses[step] for step in (4, 5, 6)}

    halfway, final = weights(tmp_path / "unbroken", 3), weights(tmp_path / "resumed", 6)
    assert torch.equal(final[:OLD], weights(byte_checkpoint, 2)[:OLD].to(final.dtype))
    assert (final[OLD:SIZE] != halfway[OLD:SIZE]).any(dim=1).all()


def test_without_the_flag_the_old_rows_learn_too(byte_checkpoint, motion, tmp_path):
    flags = ["--load", byte_checkpoint, "--allow-data-change", "--save", tmp_path]
    job = train(*motion, *flags, steps=3)
    assert f"The ids {OLD} to {SIZE - 1} are new" in job.log
    assert (weights(tmp_path, 3)[:OLD] != weights(byte_checkpoint, 2)[:OLD]).any(dim=1).all()


def test_the_flag_needs_new_rows(byte_checkpoint, byte_data):
    flags = [*as_flags(BYTES), "--data-path", byte_data, "--load", byte_checkpoint]
    assert "finds no new rows" in train(*flags, "--train-only-new-rows", fails=True).error


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--ckpt-format", "torch"], "--ckpt-convert-format torch_dist"),
        (["--use-distributed-optimizer"], "--no-load-optim"),
    ],
)
def test_what_cannot_be_resized_is_refused(flags, remedy, byte_data, motion, tmp_path):
    train(*flags, *as_flags(BYTES), "--data-path", byte_data, "--save", tmp_path, steps=1)
    assert remedy in train(*flags, *motion, "--load", tmp_path, fails=True).error


@pytest.mark.parametrize(("multiple", "ranks"), [(128, {"pp": 2}), (2048, {"tp": 2})])
def test_with_the_mask_the_first_loss_is_that_of_the_vocabulary(multiple, ranks, byte_data):
    flags = [*as_flags(BYTES), "--data-path", byte_data, "--make-vocab-size-divisible-by", multiple]
    losses = train(*flags, "--mask-padding-logits", **ranks).losses
    assert losses[1] == pytest.approx(math.log(OLD), abs=0.05)  # unmasked: ln 384, or ln 4096
    assert losses[2] < losses[1]
