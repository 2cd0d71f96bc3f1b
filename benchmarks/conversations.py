"""Conversations with loss masks, against transformers' `apply_chat_template` without them.

python -m benchmarks.conversations CORPUS, where CORPUS is the folder of benchmarks.make_corpus.
"""

import argparse
import json
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from benchmarks.timing import best_seconds
from megatok.data import ConversationSamples, IndexedReader, preprocess
from megatok.tokenizer import MultimodalTokenizer, SFTTokenizer
from tests.chat_templates import CALL, LLAMA3, REASONING
from tests.vocabularies import SMOLLM2, tokenizer

Conversation = list[dict[str, Any]]

TURNS = (10, 100, 1000)
JOB_TURNS = 8
JOB_WORDS = 2_000_000
THEIR_SHARE = 10  # transformers gets every tenth conversation
REPEATS = 3
ROLLOUT_STEPS = 100


class Case(NamedTuple):
    name: str
    ours: Any
    words: int
    """In a turn, on average."""
    with_tools: bool = False


def cases() -> list[Case]:
    smollm2 = tokenizer("smollm2")
    sft, with_tools = SFTTokenizer(smollm2), SFTTokenizer(smollm2, chat_template=REASONING)
    multimodal = MultimodalTokenizer(SMOLLM2, "chatml", ["<image>"], "nvlm")
    return [
        Case("SmolLM2, 200 words a turn", sft, 200),
        Case("SmolLM2, 50 words a turn", sft, 50),
        Case("SmolLM2, 5 words a turn", sft, 5),
        Case("SmolLM2, multimodal", multimodal, 50),
        Case("SmolLM2, tool calls", with_tools, 50, with_tools=True),
        Case("Llama 3's ranks", SFTTokenizer(tokenizer("llama3"), chat_template=LLAMA3), 50),
    ]


def words_in(corpus: Path) -> Iterator[str]:
    with (corpus / "prose.jsonl").open() as lines:
        for line in lines:
            yield from json.loads(line)["text"].split()


def conversation(case: Case, turns: int, words: Iterator[str], draw: random.Random) -> Conversation:
    roles = ("user", "assistant", "tool", "assistant") if case.with_tools else ("user", "assistant")
    messages: Conversation = []
    for place in range(turns):
        size = draw.randint(1, 2 * case.words - 1)
        messages.append(
            {"role": roles[place % len(roles)], "content": " ".join(islice(words, size))}
        )
        if case.with_tools and place % 4 == 1:
            messages[-1]["tool_calls"] = [CALL]
    return messages


def in_transformers(ours: Any) -> Callable[..., list[int]]:
    with tempfile.TemporaryDirectory() as folder:
        ours.save_pretrained(folder)
        theirs = AutoTokenizer.from_pretrained(
            folder, split_special_tokens=False, model_max_length=10**9
        )
    return partial(theirs.apply_chat_template, return_dict=False)


def cpu_seconds(call: Callable[[], object]) -> float:
    """With that of worker processes."""
    before = os.times()
    call()
    return sum(os.times()[:4]) - sum(before[:4])


def whole_job(case: Case, theirs: Callable[..., list[int]], corpus: Path) -> str:
    """Each run loads a new engine, which has therefore seen none of the text."""
    words, draw = words_in(corpus), random.Random(0)
    count = min(JOB_WORDS // (JOB_TURNS * case.words), 10_000)
    chats = [conversation(case, JOB_TURNS, words, draw) for _ in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, "one.jsonl"), Path(folder, "all.jsonl")]
        for file, held in zip(files, (chats[:1], chats), strict=True):
            file.write_text("".join(json.dumps({"messages": each}) + "\n" for each in held))

        def job(file: Path, run: int) -> None:
            prefix = f"{folder}/{file.stem}{run}"
            preprocess([file], prefix, case.ours, samples=ConversationSamples(), workers=1)

        times = [
            [
                *(cpu_seconds(partial(job, file, run)) for file in files),
                cpu_seconds(lambda: list(map(theirs, chats[::THEIR_SHARE]))),
            ]
            for run in range(REPEATS)
        ]
        written = IndexedReader(f"{folder}/all0_conversations_ids")
        for index in range(0, count, THEIR_SHARE):
            if written[index].tolist() != theirs(chats[index]):
                raise SystemExit(f"{case.name}: the ids differ from those of transformers.")
    start_up, whole, their_part = map(min, zip(*times, strict=True))
    speed = megabytes(chats) / (whole - start_up)
    their_speed = megabytes(chats[::THEIR_SHARE]) / their_part
    return f"{speed:8.1f} {their_speed:12.2f} {speed / their_speed:6.1f}"


def megabytes(chats: list[Conversation]) -> float:
    return sum(len(turn["content"].encode()) for each in chats for turn in each) / 1e6


def single_calls(case: Case, theirs: Callable[..., list[int]], corpus: Path) -> str:
    ratios, per_word = [], []
    for turns in TURNS:
        messages = conversation(case, turns, words_in(corpus), random.Random(turns))
        with_masks = partial(case.ours.tokenize_conversation, messages, True, False)
        if with_masks()[0].tolist() != theirs(messages):
            raise SystemExit(f"{case.name}: the ids differ from those of transformers.")
        number = max(200 // turns, 1)
        seconds = best_seconds(with_masks, partial(theirs, messages), repeats=5, number=number)
        ratios.append(f"{seconds[0] / seconds[1]:6.2f}")
        per_word.append(seconds[0] / megabytes([messages]))
    return f"{' '.join(ratios)} {per_word[-1] / per_word[0]:8.2f}"


def rollout(case: Case, theirs: Callable[..., list[int]], corpus: Path) -> str:
    """Each step is a sampled answer and the user's turn after it."""
    plain = case._replace(with_tools=False)
    messages = conversation(plain, 2 * ROLLOUT_STEPS + 1, words_in(corpus), random.Random(0))
    tok = case.ours
    answers = [
        [*tok.tokenize(turn["content"], bos=False), tok.stop_ids[0]] for turn in messages[1::2]
    ]

    def by_rollout(steps: int = ROLLOUT_STEPS) -> list[int]:
        growing = tok.rollout(messages[:1])
        for sampled, asked in zip(answers[:steps], messages[2::2], strict=False):
            growing.add_sampled(sampled)
            growing.add_messages([asked])
        return list(growing.ids)

    def by_template() -> list[int]:
        ends = range(1, len(messages) + 1, 2)
        return [theirs(messages[:end], add_generation_prompt=True) for end in ends][-1]

    if by_rollout() != by_template():
        raise SystemExit(f"{case.name}: the rollout's ids differ from those of transformers.")
    ours, their, short = best_seconds(
        by_rollout, by_template, partial(by_rollout, ROLLOUT_STEPS // 10), repeats=REPEATS
    )
    return f"{their / ours:6.1f} {ours / short / 10:8.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    corpus = parser.parse_args().corpus
    pairs = [(case, in_transformers(case.ours)) for case in cases()]

    print(f"preprocess --conversations, {JOB_TURNS} turns each, from JSON Lines to ids and masks.")
    print("MB of text for each CPU second, start-up off (target: 6 times transformers').")
    print(f"{'':26} {'megatok':>8} {'transformers':>12} {'times':>6}")
    for case, theirs in pairs:
        print(f"{case.name:26}", whole_job(case, theirs, corpus), flush=True)

    print("\nOne call: our time with masks over transformers' without (target: at most 1.5), by")
    print(f"turns; our time per byte at {TURNS[-1]:,} turns over that at {TURNS[0]} (linear: 1).")
    print(f"{'':26}", *(f"{turns:>6,}" for turns in TURNS), "  growth")
    for case, theirs in pairs:
        print(f"{case.name:26}", single_calls(case, theirs, corpus), flush=True)

    print(f"\nA rollout of {ROLLOUT_STEPS} steps: times as fast as apply_chat_template at each")
    print("(target: 10); a step's time over that in a rollout a tenth as long (constant: 1).")
    print(f"{'':26} {'times':>6} {'growth':>8}")
    for case, theirs in pairs:
        print(f"{case.name:26}", rollout(case, theirs, corpus), flush=True)


if __name__ == "__main__":
    main()
