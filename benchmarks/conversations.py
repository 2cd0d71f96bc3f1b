"""Conversations with loss masks, against transformers' `apply_chat_template` without them."""

import random
import tempfile
from functools import partial

from transformers import AutoTokenizer

from benchmarks.timing import best_seconds
from megatok.tokenizer import MultimodalTokenizer, SFTTokenizer
from tests.chat_templates import CALL, LLAMA3, REASONING
from tests.vocabularies import SMOLLM2, tokenizer

TURNS = (10, 100, 1000)
WORDS = "the a model learns to answer well, when its loss mask is right. Café 2024 x<y [1]".split()  # noqa: SIM905


def conversation(turns: int, *, words: int, with_tools: bool = False) -> list[dict[str, object]]:
    draw = random.Random(turns)
    roles = ("user", "assistant", "tool", "assistant") if with_tools else ("user", "assistant")
    messages: list[dict[str, object]] = [
        {"role": roles[place % len(roles)], "content": " ".join(draw.choices(WORDS, k=words))}
        for place in range(turns)
    ]
    for message in messages[1::4] if with_tools else ():
        message["tool_calls"] = [CALL]
    return messages


def main() -> None:
    smollm2 = tokenizer("smollm2")
    sft = SFTTokenizer(smollm2)
    cases = {
        "SmolLM2, 50 words a turn": (sft, {"words": 50}),
        "SmolLM2, 5 words a turn": (sft, {"words": 5}),
        "SmolLM2, multimodal": (
            MultimodalTokenizer(SMOLLM2, "chatml", ["<image>"], "nvlm"),
            {"words": 50},
        ),
        "SmolLM2, tool calls": (
            SFTTokenizer(smollm2, chat_template=REASONING),
            {"words": 50, "with_tools": True},
        ),
        "Llama 3's ranks": (SFTTokenizer(tokenizer("llama3"), chat_template=LLAMA3), {"words": 50}),
    }
    print("Our time with masks over transformers' without (target: at most 1.5), by turns;")
    print(f"then our time per turn at {TURNS[-1]:,} turns over that at {TURNS[0]} (linear: 1).")
    print(f"{'':26}", *(f"{turns:>6,}" for turns in TURNS), "  growth")
    for name, (ours, shape) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            ours.save_pretrained(folder)
            theirs = AutoTokenizer.from_pretrained(
                folder, split_special_tokens=False, model_max_length=10**9
            )
        ratios, per_turn = [], []
        for turns in TURNS:
            messages = conversation(turns, **shape)
            with_masks = partial(ours.tokenize_conversation, messages, True, False)
            without = partial(theirs.apply_chat_template, messages, return_dict=False)
            if with_masks()[0].tolist() != without():
                raise SystemExit(f"{name}: the ids differ from those of transformers.")
            seconds = best_seconds(with_masks, without, number=TURNS[-1] // turns)
            ratios.append(seconds[0] / seconds[1])
            per_turn.append(seconds[0] / turns)
        growth = per_turn[-1] / per_turn[0]
        print(f"{name:26}", *(f"{ratio:6.2f}" for ratio in ratios), f"{growth:8.2f}")


if __name__ == "__main__":
    main()
