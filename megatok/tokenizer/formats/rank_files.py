"""The three file formats that hold tiktoken ranks."""

import binascii
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from megatok.errors import FileError, library_failure

_FORMATS = "Megatron's JSON list, Mistral's tekken JSON or a .tiktoken rank file"


@dataclass(frozen=True, kw_only=True)
class RankFile:
    """Tokens in rank order, and whatever else the file says about itself."""

    tokens: list[bytes]
    specials_first: bool
    pattern: str | None = None
    vocab_size: int | None = None
    special_count: int | None = None
    specials: list[str] | None = None


class _Entry(msgspec.Struct, gc=False):
    rank: int
    token_bytes: bytes  # msgspec decodes the base64


class _Special(msgspec.Struct):
    rank: int
    token_str: str


class _TekkenConfig(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int


class _Tekken(msgspec.Struct):
    config: _TekkenConfig
    vocab: list[_Entry]
    special_tokens: list[_Special] | None = None


def read_rank_file(text: str, source: str) -> RankFile:
    """Any of the formats, told apart by content: Llama 3 calls its rank file tokenizer.model."""
    if not text.lstrip().startswith(("[", "{")):
        return RankFile(tokens=read_rank_lines(text.encode(), source), specials_first=False)
    with library_failure(FileError, f"{source} is cut short, or not {_FORMATS}"):
        parsed: list[_Entry] | _Tekken = msgspec.json.decode(text, type=list[_Entry] | _Tekken)
    entries = parsed if isinstance(parsed, list) else parsed.vocab
    tokens = _checked([e.token_bytes for e in entries], [e.rank for e in entries], source)
    if isinstance(parsed, list):
        return RankFile(tokens=tokens, specials_first=True)
    specials = sorted(parsed.special_tokens or (), key=lambda special: special.rank)
    return RankFile(
        tokens=tokens,
        specials_first=True,
        pattern=parsed.config.pattern,
        vocab_size=parsed.config.default_vocab_size,
        special_count=parsed.config.default_num_special_tokens,
        specials=[special.token_str for special in specials] or None,
    )


def read_rank_lines(content: bytes, source: str) -> list[bytes]:
    """A .tiktoken file: on each line a token in base64, and its rank."""
    fields = content.split()
    with library_failure(FileError, f"{source} is cut short, or not {_FORMATS}"):
        tokens = [binascii.a2b_base64(field, strict_mode=True) for field in fields[::2]]
        ranks = list(map(int, fields[1::2]))
    if len(tokens) != len(ranks):
        raise FileError(f"{source} ends in a token without a rank. Copy or download it again.")
    return _checked(tokens, ranks, source)


def write_rank_lines(tokens: Sequence[bytes]) -> bytes:
    spelled = (binascii.b2a_base64(token, newline=False) for token in tokens)
    return b"".join(b"%s %d\n" % (token, rank) for rank, token in enumerate(spelled))


def _checked(tokens: list[bytes], ranks: list[int], source: str) -> list[bytes]:
    if ranks != list(range(len(ranks))):
        place = next(place for place, rank in enumerate(ranks) if rank != place)
        raise FileError(
            f"Entry {place} of {source} has rank {ranks[place]}. Ranks must count up from 0: "
            "the file is damaged or cut short."
        )
    if len(set(tokens)) != len(tokens) or not all(tokens):
        raise FileError(f"{source} holds an empty token, or one token twice. Remove it.")
    if len(tokens) < 256 or any(len(token) != 1 for token in tokens[:256]):
        raise FileError(
            f"The first 256 tokens of {source} are not the 256 single bytes, so some texts could "
            f"not be encoded. Give {_FORMATS}."
        )
    return tokens
