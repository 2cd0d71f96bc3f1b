"""Write megatok/tokenizer/engines/suspects.json, by trying every code point on every engine.

Run it on Python 3.11, whose Unicode is version 14. It takes about six minutes. Run it again, and
then the tests, before raising a version in SWEPT_VERSIONS.
"""

import json
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import regex
from tokenizers.pre_tokenizers import Digits

from megatok import Tokenizer
from megatok.tokenizer.core.layout import as_ranges
from megatok.tokenizer.engines import suspects
from megatok.tokenizer.engines.choice import route_for
from megatok.tokenizer.engines.encoded import NO_ROOM
from megatok.tokenizer.engines.families import FAMILIES, GPT2, Family, is_portable
from megatok.tokenizer.engines.libraries import JOINT
from megatok.tokenizer.engines.routes import tokie
from megatok.tokenizer.engines.sweep import CODE_POINTS, among_accents, among_classes
from megatok.tokenizer.formats import tokenizer_json, wordpiece
from megatok.tokenizer.formats.tokenizer_json import Definition
from megatok.tokenizer.huggingface import HuggingFaceTokenizer
from megatok.tokenizer.tiktoken import TikTokenizer

EVERYTHING = [code for codes in CODE_POINTS for code in codes]
RECLASSIFIED = (0x295, 0x1171E)  # their category changed after Unicode 14
EMOJI = range(0x1F000, 0x1FB00)  # kept for pictographs: none will ever be a letter
PRIVATE_PLANES = 0xF0000
HANGUL_VOWELS_AND_ENDINGS = [*range(0x1161, 0x1176), *range(0x11A8, 0x11C3)]


def category(code: int) -> str:
    return unicodedata.category(chr(code))


@cache
def revealing_ranks() -> list[bytes]:
    """A token for any two bytes that can meet between characters, so that ids show every split."""
    ascii_bytes, lasts, firsts = range(0x80), range(0x80, 0xC0), range(0xC2, 0xF5)
    kinds = [
        (lasts, firsts),
        (lasts, ascii_bytes),
        (ascii_bytes, firsts),
        (ascii_bytes, ascii_bytes),
    ]
    pairs = (bytes([a, b]) for before, after in kinds for a in before for b in after)
    return [*(bytes([byte]) for byte in range(256)), *pairs]


def from_definition(definition: Definition, *, parse_special: bool = True) -> Tokenizer:
    content = tokenizer_json.encode(definition)
    added = {token["content"].lower(): token["id"] for token in definition["added_tokens"]}
    roles = {"unk": added.get("<unk>", added.get("[unk]"))}
    return HuggingFaceTokenizer(definition=content, roles=roles, parse_special=parse_special)


def as_ranks(tokens: Sequence[bytes], pattern: str) -> Tokenizer:
    return TikTokenizer(
        tokens=tokens, pattern=pattern, specials=[], specials_first=False, parse_special=False
    )


def as_definition(tokens: Sequence[bytes], regexes: Sequence[str]) -> Definition:
    ids = {token: rank for rank, token in enumerate(tokens)}
    definition = tokenizer_json.from_ranks(ids, pattern=regexes[-1], specials={})
    definition["pre_tokenizer"]["pretokenizers"][:0] = map(tokenizer_json.split_on, regexes[:-1])
    return definition


def forms(family: Family, pattern: str) -> Iterator[Tokenizer]:
    """The revealing vocabulary under each reference that can split by one of a family's regexes."""
    if not family.first:
        yield as_ranks(revealing_ranks(), pattern)
    if is_portable(pattern) or family.first:
        yield from_definition(as_definition(revealing_ranks(), [*family.first, pattern]))


def differences(
    tokenizer: Tokenizer, codes: Sequence[int], text_of: Callable[[int], str]
) -> Iterator[int]:
    """The code points for whose text the bare engine does not give the reference's ids."""
    route = route_for(tokenizer.describe())
    library, model_ids = route.load({}), np.array(route.model_ids)
    for first in range(0, len(codes), 1 << 12):
        some = [code for code in codes[first : first + (1 << 12)] if chr(code) != JOINT[-1]]
        texts = list(map(text_of, some))
        rows = library.encode(texts, NO_ROOM).split()
        for code, text, row in zip(some, texts, rows, strict=True):
            if model_ids[row].tolist() != tokenizer.tokenize(text, bos=False, eos=False):
                yield code


def family_differences(family: Family) -> set[int]:
    tokenizers = forms(family, family.pattern)
    return {code for each in tokenizers for code in differences(each, EVERYTHING, among_classes)}


def nfc_differences() -> set[int]:
    singles = as_definition(revealing_ranks()[:256], [GPT2.pattern])  # no merges, so no splits
    composing = from_definition(singles | {"normalizer": {"type": "NFC"}})
    found = set(differences(composing, EVERYTHING, among_accents))
    # Where only one library joins two characters, a text holds the parts and not the whole.
    found.update(*(map(ord, unicodedata.normalize("NFD", chr(code))[1:]) for code in list(found)))
    # Python cannot take apart what is newer than its Unicode, so those parts are tried in pairs.
    is_new_letter = regex.compile(r"[[\p{L}\p{M}]--\p{Han}--\p{Egyp}]", regex.V1).match
    new = [code for code in EVERYTHING if category(code) == "Cn" and is_new_letter(chr(code))]
    return found.union(differences(composing, new, with_every_partner))


def with_every_partner(code: int) -> str:
    """The character after each of its neighbours in Unicode, and before each common accent."""
    c, block = chr(code), code & ~0x7F
    neighbours = (chr(each) + c for each in range(block, block + 0x80))
    return " ".join([*neighbours, *(c + chr(accent) for accent in range(0x300, 0x315))])


def numeric_characters() -> set[int]:
    """What the step for digits cuts at, beside the ASCII digits."""
    cut = Digits(individual_digits=True).pre_tokenize_str
    return {code for code in EVERYTHING[128:] if len(cut(f"a{chr(code)}")) > 1}


def combining() -> set[int]:
    """What NFC replaces, moves, or joins to the character before it."""
    codes = set(HANGUL_VOWELS_AND_ENDINGS)
    for character in map(chr, EVERYTHING):
        if unicodedata.combining(character) or not unicodedata.is_normalized("NFC", character):
            codes.add(ord(character))
        else:
            codes.update(map(ord, unicodedata.normalize("NFD", character)[1:]))
    return codes


def bert_differences(codes: list[int], *, lower_case: bool, original: bool) -> Iterator[int]:
    """With a token for every character, so that no difference hides behind [UNK]."""
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*specials, *(lead + chr(code) for lead in ("", "##") for code in codes)]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    bert = from_definition(wordpiece.define(vocab, lower_case=lower_case, original=original))
    return differences(bert, codes, lambda code: "a{0}b {0} A{0}".format(chr(code)))


def spell(codes: Iterable[int]) -> str:
    return " ".join(f"{r[0]:X}-{r[-1]:X}" if len(r) > 1 else f"{r[0]:X}" for r in as_ranges(codes))


def main() -> None:
    if unicodedata.unidata_version != "14.0.0":
        sys.exit(__doc__)
    # Libraries carry different versions of Unicode. All that we allow know version 14.
    new = {code for code in EVERYTHING if category(code) == "Cn"}
    unsettled = {*new.difference(EMOJI), *RECLASSIFIED, *range(PRIVATE_PLANES, sys.maxunicode + 1)}
    settled = [code for code in EVERYTHING if code not in unsettled]
    nfc = nfc_differences()
    sets = {
        "unsettled": unsettled,
        "new-emoji": new.intersection(EMOJI),
        "numeric": numeric_characters(),
        "nfc": nfc,
        "combining": combining() | nfc,
        **{family.names[0]: family_differences(family) for family in FAMILIES},
    }
    for original in (False, True):
        for lower_case in (False, True):
            variant = {"lower_case": lower_case, "original": original}
            sets[tokie.bert_variant(**variant)] = set(bert_differences(settled, **variant))
    for name, codes in sets.items():
        print(f"{name}: {len(codes):,} code points")
    spelled = {name: spell(codes) for name, codes in sets.items()}
    Path(suspects.__file__).with_suffix(".json").write_text(json.dumps(spelled, indent=1) + "\n")


if __name__ == "__main__":
    main()
