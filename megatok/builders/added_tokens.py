"""`--add-tokens` and `--add-special-tokens`, for every type."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path

from megatok.builders.config import TokenizerConfig
from megatok.checks import has_surrogates
from megatok.errors import ConfigError, FileError
from megatok.io.files import read_json, read_text
from megatok.io.locations import locate
from megatok.tokenizer.added_tokens import with_added_tokens
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.formats.tokenizer_json import SPACE_MARK

logger = logging.getLogger("megatok")

ADDING_OPTIONS = ("add_tokens", "add_tokens_file", "add_special_tokens", "add_special_tokens_file")


def add_tokens(tokenizer: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    """`tokenizer` with the tokens that `config` lists."""
    ordinary = listed_tokens(config, "add_tokens")
    special = listed_tokens(config, "add_special_tokens")
    if both := sorted(set(ordinary) & set(special)):
        raise ConfigError(
            f"Both add_tokens and add_special_tokens hold {_some(both)}. Give each token once."
        )
    left_out = _needless(tokenizer, [*ordinary, *special], warns=not config.rank)
    ordinary = [token for token in ordinary if token not in left_out]
    special = [token for token in special if token not in left_out]
    if not (ordinary or special):
        return tokenizer
    if ordinary and not config.rank:
        _warn_of_broken_tokens(tokenizer, ordinary)
    from megatok.tokenizer.character.tokenizer import CharacterTokenizer  # it needs numpy

    if isinstance(tokenizer, CharacterTokenizer):  # it can grow, and so remains one
        tokenizer.add_tokens(ordinary)
        tokenizer.add_tokens(special, special_tokens=True)
        return tokenizer
    parse_special = config.parses_special(auto=True)
    return with_added_tokens(
        tokenizer, ordinary=ordinary, special=special, parse_special=parse_special
    )


def listed_tokens(config: TokenizerConfig, option: str) -> list[str]:
    """The tokens of an option and then those of its files, each once."""
    tokens = list(getattr(config, option) or ())
    for file in getattr(config, f"{option}_file") or ():
        location = locate(file, revision=config.tokenizer_revision)
        tokens += _read_tokens(location.fetch(["tokens.txt"]))
    for token in tokens:
        if not token or has_surrogates(token):
            raise ConfigError(f"{option} holds {token!r:.60}, which is empty or not UTF-8 text.")
    return list(dict.fromkeys(tokens))


def _read_tokens(path: Path) -> list[str]:
    if path.suffix.lower() == ".json":
        return read_json(path, list[str], remedy='Give a list of tokens, as in ["<a>", "<b>"].')
    tokens = []
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if len(words := line.split()) > 1:
            raise FileError(
                f"{path}, line {number}: {line[:60]!r} has white space within it. Put one token on "
                "each line, or, for tokens with spaces, give a .json file that holds a list."
            )
        tokens += words
    if not tokens:
        raise FileError(f"{path} holds no tokens. Put one on each line.")
    return tokens


def _needless(tokenizer: Tokenizer, tokens: Sequence[str], *, warns: bool) -> set[str]:
    """Those of `tokens` that are not to be added. All that may surprise the user is logged."""
    ids = {token: each for token in tokens if (each := tokenizer.token_id(token)) is not None}
    markers = tokenizer.all_markers()
    present = [token for token in ids if token in markers]
    words = [token for token in ids if token not in markers]
    taken = [token for token in words if not _spells(tokenizer, ids[token], token)]
    findings = {
        "The tokenizer has %s already: left as it is.": present,
        "Not adding %s: a token for other text is spelled so.": taken,
        "The vocabulary holds %s already. No new id is needed, but each is now cut out of any "
        "text that spells it, also within a word.": [each for each in words if each not in taken],
        "Only text that spells %s exactly gets that token: its first character does not stand "
        "for a space.": [
            each for each in tokens if each[0] in (SPACE_MARK, "Ġ") and each not in ids
        ],
    }
    for message, found in findings.items():
        if found and warns:
            logger.warning(message, _some(found))
    return {*present, *taken}


def _warn_of_broken_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> None:
    """An added token is cut out of a text first, also out of what would have been one token."""
    added = {token.encode(): token for token in tokens}
    lengths = sorted(set(map(len, added)))
    markers = set(tokenizer.all_markers().values())
    broken: dict[str, int] = {}  # for each added token, the first id that holds it
    for token_id, spelled in enumerate(tokenizer.meanings()):
        if len(spelled) <= lengths[0] or token_id in markers:
            continue
        content = spelled.replace(SPACE_MARK.encode(), b" ").removeprefix(b"##")
        for length in lengths[: bisect_left(lengths, len(content))]:
            for start in range(len(content) - length + 1):
                if token := added.get(content[start : start + length]):
                    broken.setdefault(token, token_id)
    if broken:
        logger.warning(
            "Adding %s breaks up longer tokens, such as %r, so that text can get longer. To add "
            "words and parts of words, use 'megatok extend'.",
            _some(list(broken)),
            tokenizer.detokenize([next(iter(broken.values()))]),
        )


def _spells(tokenizer: Tokenizer, token_id: int, text: str) -> bool:
    """Whether an id stands for `text`. GPT-2's token `é` does not: it is a single byte."""
    piece = tokenizer.piece(token_id)
    return piece is not None and piece.opening.strip() == text.encode().strip()


def _some(tokens: Sequence[str]) -> str:
    shown = ", ".join(f"{token!r:.40}" for token in tokens[:3])
    return shown if len(tokens) <= 3 else f"{shown} and {len(tokens) - 3:,} more"
