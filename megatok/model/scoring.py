"""Bits per byte: how well a causal model predicts a text, comparable between vocabularies."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from megatok.errors import ConfigError
from megatok.model.resizing import evaluating
from megatok.tokenizer.loading import as_tokenizer

_WINDOW = 1024  # the logits of a longer one would take gigabytes


def is_causal(model: Any) -> bool:
    return bool(model.can_generate()) and not model.config.is_encoder_decoder


@torch.no_grad()
def bits_per_byte(model: Any, tokenizer: Any, texts: Sequence[str]) -> float:
    """The model's loss on `texts`, in bits for each byte of their UTF-8. Lower is better.

    A text is read in windows of at most 1,024 ids, each of which begins with `bos` or `eod`.
    """
    tok, size = as_tokenizer(tokenizer), sum(len(text.encode()) for text in texts)
    first = tok.eod if tok.bos is None else tok.bos
    if isinstance(texts, str) or not size:
        raise ConfigError(f"The texts to score are {texts!r:.60}. Give a list with some text.")
    if first is None or not is_causal(model):
        raise ConfigError(
            f"Cannot score a {type(model).__name__} with {tok!r}. Give a causal language model, "
            "and a tokenizer with a bos or eod token."
        )
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _WINDOW
    step, nats = min(context, _WINDOW) - 1, 0.0
    with evaluating(model):
        for text in texts:
            ids = tok.tokenize(text, bos=False, eos=False)
            for start in range(0, len(ids), step):
                window = torch.tensor([first, *ids[start : start + step]], device=model.device)
                logits = model(input_ids=window[None]).logits[0, :-1].float()
                nats += torch.nn.functional.cross_entropy(
                    logits, window[1:], reduction="sum"
                ).item()
    return nats / math.log(2) / size
