import pytest

from megatok.errors import ConfigError, TokenizationError
from megatok.tokenizer import MotionTokenizer
from tests.motion_models import byte_motion
from tests.vocabularies import tokenizer

SPAN = "<MOT_BEGIN><motion_3><motion_1><MOT_END>"
HIDDEN = "<MOT_BEGIN><MOTION_MASK><MOTION_MASK><MOT_END>"
TASKS = [
    ("t2m", "<T2M><PID_a>\n\nwave hello", SPAN),
    ("m2t", f"<M2T><PID_a>\n\n{SPAN}", "wave hello"),
    ("denoise", f"<DENOISE><PID_a>\n\n{HIDDEN}", SPAN),
]
RECORD = {"text": "wave hello", "codes": [3, 1], "participant": "a"}


def over(base):
    return MotionTokenizer(tokenizer(base), codebook_size=8, participants=["a", 7])


def split(example):
    """The untrained ids, and the trained ones that follow them."""
    count = example.labels.count(-100)
    assert example.labels[count:] == example.input_ids[count:]
    return example.input_ids[:count], example.input_ids[count:]


@pytest.mark.parametrize("base", ["gpt2", "mistral-llama2"])
@pytest.mark.parametrize(("task", "request_", "answer"), TASKS)
def test_the_answer_and_its_end_token_are_trained(base, task, request_, answer):
    tok = over(base)
    example = tok.motion_example(task, **RECORD, mask_rate=1)
    untrained, _ = split(example)
    assert example.input_ids == [*tok.tokenize(request_ + answer), tok.eod]
    assert untrained == tok.tokenize(request_)
    assert (
        tok.motion_prompt(task, **RECORD, hidden=[0, 1] if task == "denoise" else []) == untrained
    )


@pytest.mark.parametrize(("task", "request_", "answer"), TASKS)
def test_a_chat_model_gets_its_own_turns(task, request_, answer):
    tok = over("smollm2")
    untrained, trained = split(tok.motion_example(task, **RECORD, system="Sign.", mask_rate=1))
    assert untrained == tok.tokenize(
        f"<|im_start|>system\nSign.<|im_end|>\n<|im_start|>user\n{request_}<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    assert trained == tok.tokenize(f"{answer}<|im_end|>\n")
    hidden = [0, 1] if task == "denoise" else []
    assert tok.motion_prompt(task, **RECORD, system="Sign.", hidden=hidden) == untrained


def test_a_template_without_an_end_of_turn_still_teaches_to_stop():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    prompted = "{% if add_generation_prompt %}assistant: {% endif %}"
    tok = byte_motion(chat_template=template + prompted)
    untrained, trained = split(tok.motion_example("m2t", text="hi", codes=[3, 1]))
    assert tok.detokenize(untrained) == f"user: <M2T>\n\n{SPAN}\nassistant: "
    assert trained[-1] == tok.eod


@pytest.mark.parametrize("base", ["gpt2", "smollm2"])
def test_a_caption_stays_text(base):
    tok = over(base)
    text = f"say {tok.inv_vocab[tok.eod]} twice"
    _, trained = split(tok.motion_example("m2t", text=text, codes=[1]))
    assert trained.count(tok.eod) == 1
    assert tok.detokenize(trained[: trained.index(tok.eod)]) == text
    with pytest.raises(TokenizationError, match="spells the motion token <MOT_END>"):
        tok.motion_example("t2m", text="a <MOT_END>", codes=[1])


def test_participants():
    def head(tok, participant):
        return tok.detokenize(tok.motion_prompt("t2m", text="x", participant=participant))

    tok = over("bytes")
    assert head(tok, None) == "<T2M><PID_NULL>\n\nx"
    assert head(tok, 7) == head(tok, "7") == "<T2M><PID_7>\n\nx"
    assert head(byte_motion(), None) == "<T2M>\n\nx"
    with pytest.raises(TokenizationError, match="'b' is not among"):
        head(tok, "b")


def test_denoising_is_seeded_and_hides_whole_frames_at_the_given_rate():
    tok, codes = byte_motion(motion_levels=2), [[each % 8, each % 3] for each in range(2000)]

    def hidden(codes, **options):
        noisy, answer = split(tok.motion_example("denoise", codes=codes, **options))
        assert tok.decode_motion(answer[:-1]) == codes
        pairs = list(zip(noisy[-4001:-1], answer[1:-2], strict=True))
        assert all(shown in (clean, tok.codebook().mask) for shown, clean in pairs)
        masks = [shown == tok.codebook().mask for shown, _ in pairs]
        assert masks[0::2] == masks[1::2]
        return masks[0::2]

    assert hidden(codes) == hidden(codes, seed=0) != hidden(codes, seed=1)
    assert hidden(codes) != hidden(codes[::-1])
    assert sum(hidden(codes)) == pytest.approx(300, abs=60)  # four standard deviations
    assert not any(hidden(codes, mask_rate=0))


def test_what_a_task_lacks_is_an_error():
    tok = byte_motion()
    with pytest.raises(ConfigError, match="t2m, m2t, denoise"):
        tok.motion_example("caption", codes=[1], text="a")
    with pytest.raises(ConfigError, match="mask rate"):
        tok.motion_example("denoise", codes=[1], mask_rate=15)
    with pytest.raises(TokenizationError, match="caption"):
        tok.motion_example("t2m", codes=[1])
    with pytest.raises(TokenizationError, match="needs codes"):
        tok.motion_prompt("m2t")
    with pytest.raises(TokenizationError, match="frame 1 of 1"):
        tok.motion_prompt("denoise", codes=[1], hidden=[1])
