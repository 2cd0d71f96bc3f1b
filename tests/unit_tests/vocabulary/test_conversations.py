"""Conversations count as the texts that their turns say."""

import json

import pytest

from megatok import MegatokError
from megatok.data import ConversationSamples
from megatok.vocabulary import count_words
from tests.corpora import jsonl, write
from tests.vocabularies import tokenizer

CALL = {"type": "function", "function": {"name": "погода", "arguments": {"город": "Тверь"}}}
RECORDS = [
    {"conversations": [{"from": "human", "value": "Кто там?"}, {"from": "gpt", "value": "Я."}]},
    {
        "tools": [{"type": "function", "function": {"name": "погода"}}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "А здесь?"}, {"type": "image"}]},
            {"role": "assistant", "reasoning_content": "Спрошу.", "tool_calls": [CALL]},
            {"role": "tool", "content": "дождь"},
        ],
    },
    {"prompt": "東京は?", "chosen": "晴れ", "rejected": "知らない"},
]
SAID = [
    *("Кто там?", "Я.", '{"type": "function", "function": {"name": "погода"}}', "А здесь?"),
    *("Спрошу.", "погода", '{"город": "Тверь"}', "дождь", "東京は?", "晴れ"),
]


@pytest.fixture
def chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(tmp_path / "chats.jsonl", "\n".join(map(json.dumps, RECORDS)))


@pytest.mark.parametrize(
    ("command", "result"),
    [
        (["count-words"], ""),
        (["train-bpe", "--vocab-size", 300], "tokenizer.json"),
        (["extend", "--tokenizer-type", "ByteLevelTokenizer", "--new-tokens", 9], "tokenizer.json"),
        (["train-characters"], "tokenizer.json"),
    ],
)
def test_each_command_makes_what_it_makes_of_those_texts(command, result, run, chats, tmp_path):
    run(*command, "--workers", 1, "--input", chats, "--conversations", "--output", "found")
    texts = write(tmp_path / "texts.jsonl", jsonl(SAID))
    run(*command, "--workers", 1, "--input", texts, "--output", "expected")
    found, expected = (tmp_path / name / result for name in ("found", "expected"))
    assert found.read_bytes() == expected.read_bytes()


def test_a_pair_gives_both_answers_and_its_prompt_once(run, chats):
    tokenizer("bytes").save_pretrained("bytes")
    flags = ["compare", "bytes", "--input", chats, "--json", "--workers", 1, "--preferences"]
    assert "without --conversations" in run(*flags, fails=True)
    found = json.loads(run(*flags, "--conversations", "--on-bad-record", "skip"))
    assert (found["documents"], found["tokens"]) == (3, len("東京は?晴れ知らない".encode()))


def test_a_bad_conversation_is_named_by_its_line(chats):
    chats.write_text(chats.read_text() + '\n{"messages": [{"role": "cat", "content": ""}]}')
    with pytest.raises(MegatokError, match=r"line 4: .*cat"):
        count_words(chats, samples=ConversationSamples(), workers=1)


def test_options_that_would_have_no_effect_are_refused(chats):
    with pytest.raises(MegatokError, match="without options"):
        count_words(chats, samples=ConversationSamples(max_length=9))
    with pytest.raises(MegatokError, match="--json-keys is not used"):
        count_words(chats, samples=ConversationSamples(), json_keys=["prompt"])
