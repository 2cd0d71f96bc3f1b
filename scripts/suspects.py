"""Write the engines' suspects.json. Run it on Python 3.11, whose Unicode is version 14.

Run it again, and then the tests, before raising the version of an engine.
"""

import json
import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from megatok.tokenizer.core.layout import as_ranges
from megatok.tokenizer.engines import suspects, tokie_routes
from megatok.tokenizer.formats import tokenizer_json, wordpiece
from megatok.tokenizer.huggingface import HuggingFaceTokenizer

RECLASSIFIED = (0x295, 0x1171E)  # their category changed after Unicode 14
PRIVATE_PLANES = 0xF0000


def category(code: int) -> str:
    return unicodedata.category(chr(code))


def bert_differences(codes: list[int], *, lower_case: bool, original: bool) -> list[int]:
    """With a token for every character, so that no difference hides behind [UNK]."""
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*specials, *(lead + chr(code) for lead in ("", "##") for code in codes)]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    definition = wordpiece.define(vocab, lower_case=lower_case, original=original)
    reference = HuggingFaceTokenizer(definition=tokenizer_json.encode(definition), roles={})
    texts = [f"a{chr(code)}b {chr(code)} A{chr(code)}" for code in codes]
    ids, lengths = tokie_routes.bert_engine(definition["model"], lower_case=lower_case)(texts)
    rows = zip(codes, texts, np.split(ids, np.cumsum(lengths)), strict=False)
    return [code for code, text, row in rows if row.tolist() != reference.tokenize(text)]


def spell(codes: Iterable[int]) -> str:
    return " ".join(f"{r[0]:X}-{r[-1]:X}" if len(r) > 1 else f"{r[0]:X}" for r in as_ranges(codes))


def main() -> None:
    if unicodedata.unidata_version != "14.0.0":
        sys.exit(__doc__)
    everything = range(sys.maxunicode + 1)
    # Libraries carry different versions of Unicode, and agree only on what all of them know.
    unsettled = {code for code in everything if code >= PRIVATE_PLANES or category(code) == "Cn"}
    unsettled.update(RECLASSIFIED)
    settled = [code for code in everything if code not in unsettled and category(code) != "Cs"]
    sets = {
        "unsettled": spell(unsettled),
        "numeric": spell(code for code in settled if code > 127 and category(code)[0] == "N"),
    }
    for original in (False, True):
        for lower_case in (False, True):
            variant = {"lower_case": lower_case, "original": original}
            sets[tokie_routes.bert_variant(**variant)] = spell(bert_differences(settled, **variant))
    Path(suspects.__file__).with_suffix(".json").write_text(json.dumps(sets, indent=1) + "\n")


if __name__ == "__main__":
    main()
