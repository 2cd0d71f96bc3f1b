import pytest
import torch

from megatok.errors import ConfigError, MismatchError
from megatok.model import MotionSpanProcessor, grow_embeddings
from tests.motion_models import BYTES, byte_motion, tiny_llama
from tests.vocabularies import tokenizer


def generate(tok, prompts, limits, **options):
    """The codes that a model with random weights writes for each prompt."""
    model, width = tiny_llama(), max(map(len, prompts))
    grow_embeddings(model, tok)
    batch = torch.tensor([[tok.pad] * (width - len(each)) + each for each in prompts])
    processor = MotionSpanProcessor(tok, prompt_length=width, **limits)
    rows = model.generate(
        batch,
        attention_mask=batch != tok.pad,
        logits_processor=[processor],
        max_new_tokens=processor.max_new_tokens,
        eos_token_id=tok.eod,
        pad_token_id=tok.pad,
        **options,
    )
    motions = []
    for row in rows.tolist():
        start = width - (row[width - 1] == tok.codebook().begin)
        stop = row.index(tok.eod, start)
        assert set(row[stop:]) <= {tok.eod, tok.pad}
        motions.append(tok.decode_motion(row[start:stop]))
    return motions


@pytest.mark.parametrize("levels", [1, 3])
def test_sampling_gives_well_formed_spans_of_every_allowed_length(levels):
    tok = byte_motion(motion_levels=levels, motion_codebook_size=3)
    prompts = [
        tok.motion_prompt("t2m", text="wave"),
        tok.motion_prompt("denoise", codes=[[1] * levels] * 2, hidden=[0]),  # ends with a span
        [*tok.motion_prompt("t2m", text="go"), tok.codebook().begin],
    ]
    limits = {"min_frames": 2, "max_frames": 5}
    motions = generate(tok, prompts, limits, do_sample=True, num_return_sequences=40)
    for first in (0, 40, 80):
        assert set(map(len, motions[first : first + 40])) == {2, 3, 4, 5}


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"no_repeat_ngram_size": 1, "do_sample": True}], ids=str
)
def test_each_prompt_keeps_its_own_limits_and_the_allowed_codes(options):
    limits = {"min_frames": [1, 6], "max_frames": [1, 6], "codes": [2, 5]}
    short, long = generate(byte_motion(), [[1, 2], [3]], limits, **options)
    assert (len(short), len(long)) == (1, 6)
    assert {*short, *long} <= {2, 5}


def test_allowed_scores_are_unchanged():
    tok, scores = byte_motion(), torch.randn(1, 384)
    processor = MotionSpanProcessor(tok, prompt_length=1, max_frames=4)
    result = processor(torch.tensor([[1, *tok.encode_motion([0])[:2]]]), scores)[0]
    allowed = list(range(BYTES + 1, BYTES + 10))  # the end marker and the eight codes
    assert result.isfinite().nonzero().flatten().tolist() == allowed
    assert torch.equal(result[allowed], scores[0, allowed])


@pytest.mark.parametrize(
    "limits",
    [
        {"min_frames": 5},
        {"min_frames": -1},
        {"max_frames": 2.5},
        {"min_frames": [1, 1], "max_frames": [2, 2, 2]},
        {"codes": [8]},
        {"codes": []},
        {"prompt_length": 0},
    ],
    ids=str,
)
def test_impossible_limits_are_refused(limits):
    with pytest.raises(ConfigError):
        MotionSpanProcessor(byte_motion(), **{"prompt_length": 1, "max_frames": 4, **limits})


def test_a_tokenizer_model_or_batch_that_does_not_fit_is_refused():
    with pytest.raises(ConfigError, match="MotionTokenizer"):
        MotionSpanProcessor(tokenizer("bytes"), prompt_length=2, max_frames=4)
    processor = MotionSpanProcessor(byte_motion(), prompt_length=2, max_frames=4)
    with pytest.raises(MismatchError, match="grow_embeddings"):
        processor(torch.tensor([[1, 2]]), torch.zeros(1, BYTES))
    with pytest.raises(ConfigError, match="prompt_length"):
        processor(torch.tensor([[1]]), torch.zeros(1, 384))
