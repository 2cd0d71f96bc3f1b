"""Builders of the GPT-2, BERT and character types, from their vocabulary files."""

from pathlib import Path
from typing import Any

import msgspec

from megatok.builders.compat import compat_of
from megatok.builders.config import TokenizerConfig
from megatok.builders.huggingface import with_special_tokens
from megatok.errors import ConfigError, FileError
from megatok.io.files import naming, read_json, read_text
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.extended import ExtendedTokenizer, sentinels
from megatok.tokenizer.formats import tokenizer_json, wordpiece
from megatok.tokenizer.huggingface import HuggingFaceTokenizer
from megatok.tokenizer.loading import with_borrowed_roles

_END_OF_TEXT = "<|endoftext|>"
_CORE_CASED_SENTINELS = 100


def build_gpt2(config: TokenizerConfig) -> Tokenizer:
    path = config.location("vocab_file").fetch(["vocab.json"])
    vocab = read_json(path, dict[str, int], remedy="Give a whole vocab.json.")
    _require(vocab, [_END_OF_TEXT], path)
    merges = _read_merges(config.location("merge_file").fetch(["merges.txt"]), vocab)
    end = vocab[_END_OF_TEXT]
    definition = tokenizer_json.define(
        {"type": "BPE", "vocab": vocab, "merges": merges},
        specials={_END_OF_TEXT: end},
        pre_tokenizer=tokenizer_json.byte_level(use_regex=True),
        decoder=tokenizer_json.byte_level(use_regex=True),
    )
    # The library would drop a byte that has no token, where Megatron fails.
    _require(vocab, list(tokenizer_json.spell_bytes(bytes(range(256)))), path)
    roles = dict.fromkeys(("bos", "eos", "unk"), end)
    return with_special_tokens(_finish(config, path, definition, roles), config)


def build_bert_lower_case(config: TokenizerConfig) -> Tokenizer:
    return with_special_tokens(_build_bert(config, lower_case=True), config)


def build_bert_cased(config: TokenizerConfig) -> Tokenizer:
    bert = _build_bert(config, lower_case=False)
    if compat_of(config).original_bert:
        return bert
    extra = sentinels(_CORE_CASED_SENTINELS)
    return ExtendedTokenizer(bert, tokens=extra, additional=extra, parse_special=bert.parse_special)


def build_character(config: TokenizerConfig) -> Tokenizer:
    from megatok.tokenizer.character.tokenizer import CharacterTokenizer  # it needs numpy

    location = config.tokenizer_model or config.vocab_file
    if not location or (config.tokenizer_model and config.vocab_file):
        raise ConfigError(
            "CharacterTokenizer needs either tokenizer_model (--tokenizer-model) or vocab_file "
            "(--vocab-file). `megatok train-characters` makes a folder to give as the first."
        )
    chosen = config.special_tokens_in_text
    options = {} if chosen == "auto" else {"parse_special": chosen == "parse"}
    return CharacterTokenizer.from_pretrained(
        location, revision=config.tokenizer_revision, **options
    )


def _build_bert(config: TokenizerConfig, *, lower_case: bool) -> Tokenizer:
    path = config.location("vocab_file").fetch(["vocab.txt"])
    lines = read_text(path).rstrip("\n").split("\n")
    original = compat_of(config).original_bert
    vocab = {line.strip() if original else line: number for number, line in enumerate(lines)}
    _require(vocab, list(wordpiece.ROLE_TOKENS.values()), path)
    definition = wordpiece.define(vocab, lower_case=lower_case, original=original)
    if not original and not config.tokenizer_hf_no_include_special_tokens:
        edges = ({name: vocab[name]} for name in ("[CLS]", "[SEP]"))
        definition["post_processor"] = tokenizer_json.template(*edges)
    roles = {role: vocab[name] for role, name in wordpiece.ROLE_TOKENS.items()}
    bert = _finish(config, path, definition, roles)
    if not original:
        return bert
    extra = sentinels(config.vocab_extra_ids)
    return ExtendedTokenizer(
        bert,
        tokens=["[BOS]", "[EOS]", *extra],
        roles={"bos": "[BOS]", "eos": "[EOS]", "eod": "[EOS]"},
        additional=extra,
        parse_special=bert.parse_special,
    )


def _finish(
    config: TokenizerConfig, path: Path, definition: dict[str, Any], roles: dict[str, Any]
) -> Tokenizer:
    compat = compat_of(config)
    if compat.borrows_roles:
        roles = with_borrowed_roles(roles)
    with naming(path):
        return HuggingFaceTokenizer(
            definition=msgspec.json.encode(definition),
            roles={**roles, "eod": roles.get("eos")},
            parse_special=config.parses_special(auto=compat.parses_special),
        )


def _require(vocab: dict[str, int], tokens: list[str], path: Path) -> None:
    if missing := [token for token in tokens if token not in vocab]:
        raise FileError(
            f"{path} lacks the token {missing[0]!r}. It is cut short, or not this type's "
            "vocabulary: check the path and the tokenizer type."
        )


def _read_merges(path: Path, vocab: dict[str, int]) -> list[list[str]]:
    merges = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        pair = line.split()
        if not pair or (number == 1 and line.startswith("#version")):
            continue
        if len(pair) != 2 or not all(token in vocab for token in (*pair, "".join(pair))):
            raise FileError(
                f"{path}, line {number}: {line[:60]!r} is not a merge of two tokens of the "
                "vocabulary. The file is cut short, or belongs to another vocab.json."
            )
        merges.append(pair)
    # Merges make tokens in the order of their ids, so the next token shows if one is missing.
    next_id = max((vocab["".join(pair)] for pair in merges), default=255) + 1
    after = next((token for token, token_id in vocab.items() if token_id == next_id), "")
    if any(after[:cut] in vocab and after[cut:] in vocab for cut in range(1, len(after))):
        raise FileError(
            f"{path} ends after {len(merges):,} merges, and none makes the token {after!r}. "
            "It is cut short: copy or download it again."
        )
    return merges
