"""`--add-tokens` and `--add-special-tokens`, for every type."""

import logging
from collections.abc import Sequence
from pathlib import Path

from megatok.builders.config import TokenizerConfig
from megatok.checks import has_surrogates
from megatok.errors import ConfigError, FileError
from megatok.files import read_json, read_text
from megatok.tokenizer.added_tokens import with_added_tokens
from megatok.tokenizer.base import Tokenizer

logger = logging.getLogger("megatok")

OPTIONS = {"add_tokens", "add_tokens_file", "add_special_tokens", "add_special_tokens_file"}


def add_tokens(tokenizer: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    """`tokenizer` with the tokens that `config` lists."""
    ordinary, special = _listed(config, "add_tokens"), _listed(config, "add_special_tokens")
    if both := sorted(set(ordinary) & set(special)):
        raise ConfigError(
            f"Both add_tokens and add_special_tokens hold {_some(both)}. Give each token once."
        )
    known = [token for token in (*ordinary, *special) if tokenizer.token_id(token) is not None]
    markers = tokenizer.all_markers()
    present = [token for token in known if token in markers]
    taken = [token for token in known if token not in markers and _misleads(tokenizer, token)]
    left_out = {*present, *taken}
    if not config.rank:
        if present:
            logger.warning("The tokenizer has %s already: left as it is.", _some(present))
        if taken:
            logger.warning("Not adding %s: a token for other text is spelled so.", _some(taken))
        if kept := [token for token in known if token not in left_out]:
            logger.warning(
                "The vocabulary holds %s already. No new id is needed, but each is now cut out of "
                "any text that spells it, also within a word.",
                _some(kept),
            )
    ordinary = [token for token in ordinary if token not in left_out]
    special = [token for token in special if token not in left_out]
    if not (ordinary or special):
        return tokenizer
    from megatok.tokenizer.character.tokenizer import CharacterTokenizer  # it needs numpy

    if isinstance(tokenizer, CharacterTokenizer):  # it can grow, and so remains one
        tokenizer.add_tokens(ordinary)
        tokenizer.add_tokens(special, special_tokens=True)
        return tokenizer
    parse_special = config.parses_special(auto=True)
    return with_added_tokens(tokenizer, ordinary, special, parse_special=parse_special)


def _listed(config: TokenizerConfig, option: str) -> list[str]:
    """The tokens of an option and then those of its file, each once."""
    tokens = list(getattr(config, option) or ())
    if getattr(config, f"{option}_file") is not None:
        tokens += _read_tokens(config.location(f"{option}_file").fetch(["tokens.txt"]))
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


def _misleads(tokenizer: Tokenizer, token: str) -> bool:
    """Whether the token spelled so stands for other text, as GPT-2's `é` does for one byte."""
    token_id = tokenizer.token_id(token)
    piece = None if token_id is None else tokenizer.piece(token_id)
    return piece is not None and piece.opening.strip() != token.encode().strip()


def _some(tokens: Sequence[str]) -> str:
    shown = ", ".join(f"{token!r:.40}" for token in tokens[:3])
    return shown if len(tokens) <= 3 else f"{shown} and {len(tokens) - 3:,} more"
