"""Byte-level BPE, as a rank file or a `tokenizer.json`, and how each is put to gigatoken."""

import re
from functools import cache
from itertools import groupby

import msgspec

from megatok.tokenizer.core.description import RankTable
from megatok.tokenizer.engines.digits import CUT_BEFORE_DIGIT, DIGITS, can_form
from megatok.tokenizer.engines.families import GPT2, Family, family_of, is_portable
from megatok.tokenizer.engines.libraries import GIGATOKEN, JOINT, ByteLevel, Loader, Ranks
from megatok.tokenizer.engines.route import (
    DISTRUSTED,
    MOST_UNBROKEN_FOR_TOKENIZERS,
    NoRouteError,
    Route,
    merges_among,
    with_fillers,
)
from megatok.tokenizer.engines.suspects import unicode_sets
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.rank_files import write_rank_lines
from megatok.tokenizer.formats.tokenizer_json import Definition, stages

# Letters that every version of Unicode has: Latin, Greek, Cyrillic, Hebrew, Arabic, Devanagari,
# Thai, Japanese, Chinese and Korean.
_LETTERS = (
    r"A-Za-z\u03b1-\u03c9\u0400-\u045f\u05d0-\u05ea\u0621-\u063a\u0641-\u064a\u0905-\u0939"
    r"\u0e01-\u0e2e\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5\uac00-\ud7a3"
)
_STOPS = r"\r\n,;，。、"
# In every family, a word ends before a space that follows anything else. A word of letters or
# digits also ends before a stop, and one of letters before a digit.
_CUTS = rf"[ {_STOPS}0-9](?:(?<=\S )|(?<=[0-9{_LETTERS}][{_STOPS}])|(?<=[A-Za-z][0-9]))"
# tiktoken fails on a million spaces, and whether a text is bad must not depend on engines.
_LONGEST_FOR_TIKTOKEN = 500_000
_ALPHABET = tokenizer_json.spell_bytes(bytes(range(256)))
_IN_JOINT = f"[{JOINT}]"
_IN_ALPHABET = re.compile(f"[{re.escape(_ALPHABET)}]+")


def for_ranks(table: RankTable) -> Route:
    family = family_of([table.pattern])
    if family is None:
        raise NoRouteError("no engine has this split pattern")
    model_ids = list(range(table.first_id + len(table.tokens)))
    load: Loader
    if family.engine_scheme:
        load = Ranks(write_rank_lines(table.tokens), family.engine_scheme)
        model_ids = model_ids[table.first_id :]
    else:  # gigatoken's loader of ranks panics on a token that no merge gives, as Llama 3 has them
        ids = {token: each for each, token in enumerate(table.tokens, table.first_id)}
        model = tokenizer_json.from_ranks(ids, pattern=table.pattern, specials={})["model"]
        splitting = {"pre_tokenizer": _splitting(family)}
        load = ByteLevel(msgspec.json.encode(model), splitting, len(model_ids))
    return Route(
        name=GIGATOKEN,
        load=load,
        model_ids=model_ids,
        finds_markers=True,
        breaks_markers=_IN_JOINT,
        cuts=_CUTS,
        longest=_LONGEST_FOR_TIKTOKEN,
        suspect_sets=[family.names[0], *unicode_sets(_letters_for_tiktoken)],
        suspect_characters=[JOINT[-1]],
        suspect_pattern=family.differs_at,
    )


def for_definition(definition: Definition) -> Route:
    normalizers = [step["type"] for step in stages(definition.get("normalizer"))]
    if normalizers not in ([], ["NFC"]):
        raise NoRouteError("no engine is known to agree on this normalizer")
    steps = list(stages(definition.get("pre_tokenizer")))
    splits_digits = len(steps) == 2 and steps[0] == DIGITS
    family = family_of_steps(steps[1:] if splits_digits else steps)
    if family is None or (family.engine_scheme and normalizers):
        raise NoRouteError("no engine is known to agree on this pre-tokenizer")

    # No word has a token that is spelled outside the alphabet, but gigatoken reads it as bytes.
    model = definition["model"]
    own = {token: each for token, each in model["vocab"].items() if _IN_ALPHABET.fullmatch(token)}
    if splits_digits:
        own = {token: each for token, each in own.items() if can_form(token)}
    # The reference drops a byte that has no token. The engine needs all 256.
    vocab, model_ids = with_fillers(model["vocab"], set(_ALPHABET) - own.keys())
    vocab = own | {letter: vocab[letter] for letter in _ALPHABET}
    merges = merges_among(model, own)
    if splits_digits:
        merges = [pair for pair in merges if can_form("".join(pair))]
    whole_words = bool(model.get("ignore_merges"))
    if family.engine_scheme:
        added = {token["content"] for token in definition.get("added_tokens", ())}
        tokens = _in_rank_order(merges, own.keys() - added if whole_words else set())
        load: Loader = _as_ranks(tokens, merges, family.engine_scheme)
        model_ids = [own.get(token, DISTRUSTED) for token in tokens]
    else:
        plain = {"type": "BPE", "ignore_merges": whole_words, "vocab": vocab, "merges": merges}
        normalizer = {"type": "NFC"} if normalizers else None
        engine_stages = {"normalizer": normalizer, "pre_tokenizer": _splitting(family)}
        load = ByteLevel(msgspec.json.encode(plain), engine_stages, len(model_ids), splits_digits)

    sets = [family.names[0], *unicode_sets(_letters_for_tokenizers)]
    if normalizers:
        sets.append("nfc")
    if splits_digits:
        sets.append("numeric")
    return Route(
        name=GIGATOKEN,
        load=load,
        model_ids=model_ids,
        finds_markers=True,
        breaks_markers=f"{_IN_JOINT}|{CUT_BEFORE_DIGIT}" if splits_digits else _IN_JOINT,
        normalizes=bool(normalizers),
        cuts=_CUTS,
        most_unbroken=MOST_UNBROKEN_FOR_TOKENIZERS,
        suspect_sets=sets,
        suspect_characters=[JOINT[-1]],
        suspect_pattern=family.differs_at,
    )


def family_of_steps(steps: list[Definition]) -> Family | None:
    """gigatoken reads only the regexes of these steps, so all else in them is checked here."""
    *splits, last = steps or [{}]
    if last.get("type") != "ByteLevel" or last.get("add_prefix_space", True):
        return None
    if last.get("use_regex", True):
        return None if splits else GPT2
    regexes = [step.get("pattern", {}).get("Regex") for step in splits]
    family = family_of(regexes)
    if family is None:
        return None
    if family.first:
        return family if splits == list(map(tokenizer_json.split_on, regexes)) else None
    # Where a regex matches all of a text, keeping its matches is the same as isolating them.
    [regex] = regexes
    isolating = tokenizer_json.split_on(regex)
    keeping = tokenizer_json.split_on(regex, "Removed") | {"invert": True}
    return family if splits[0] in (isolating, keeping) and is_portable(regex) else None


def _splitting(family: Family) -> Definition:
    regexes = [*family.first, family.engine_pattern or family.pattern]
    return {"type": "Sequence", "pretokenizers": list(map(tokenizer_json.split_on, regexes))}


def _in_rank_order(merges: list[tuple[str, str]], words: set[str]) -> list[str]:
    """The tokens of a merge list that was made from ranks. `words` must be among them."""
    tokens = [*_ALPHABET, *(token for token, _ in groupby(map("".join, merges)))]
    if len(set(tokens)) < len(tokens) or not words.issubset(tokens):
        raise NoRouteError("gigatoken has this splitting only for merges that follow ranks")
    return tokens


def _as_ranks(tokens: list[str], merges: list[tuple[str, str]], scheme: str) -> Ranks:
    """Ranks join any two tokens that make a third, and the list may lack some of those merges.

    A token forms in any text as it does alone. So if the listed merges make it, no other is needed.
    """
    import tokenizers

    vocab = {token: rank for rank, token in enumerate(tokens)}
    if unlisted := set(tokenizer_json.every_merge(vocab)).difference(merges):
        listed = tokenizers.models.BPE(vocab, merges)
        if any(len(listed.tokenize(token)) > 1 for token in set(map("".join, unlisted))):
            raise NoRouteError("gigatoken has this splitting only for merges that follow ranks")
    return Ranks(write_rank_lines(list(map(tokenizer_json.unspell_bytes, tokens))), scheme)


@cache
def _letters_for_tiktoken(text: str) -> str:
    import tiktoken

    ranks = {bytes([byte]): byte for byte in range(256)}
    letters = tiktoken.Encoding("", pat_str=r"\p{L}", mergeable_ranks=ranks, special_tokens={})
    return letters.decode(letters.encode_ordinary(text))


@cache
def _letters_for_tokenizers(text: str) -> str:
    import tokenizers

    others = tokenizers.normalizers.Replace(tokenizers.Regex(r"\P{L}"), "")
    letters: str = others.normalize_str(text)
    return letters
