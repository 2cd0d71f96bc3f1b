"""Texts on which encoders tend to part ways. An engine must get all right to be used."""

from collections import defaultdict
from collections.abc import Collection

from megatok.tokenizer.core.description import Description

_MARKERS_OF_A_KIND = 8

TEXTS = [
    "",
    " ",
    "a",
    "Hello, world! It's 2026, they've paid $1,234,567.89; I'M SURE he'Ll say 'tis so.",
    "  leading, trailing and   inner spaces  ",
    "tabs\tand\r\nline ends\n\n\n \n\t\n  x \r y\f",
    "parseHTTPResponse(x)/y//z\n#include <stdio.h>\n\tif (a->b != 0x1F) { return -1; }\n",
    "Съешь ещё этих мягких французских булок. ΟΔΥΣΣΕΥΣ İstanbul ǅ ß",
    "東京の天気は晴れです。한국어 文本，测试。हिन्दी भाषा ภาษาไทย مرحبا",
    "café cafe\u0301 Ångström ﬁne ① ½ x² ２０",
    "🦊 👩\u200d👩\u200d👧 🇩🇪 no\u00a0break zero\u200bwidth ideographic\u3000space \u2581 \ufffd",
    "https://example.org/a_b?c=d&e=%20f user@example.org",
    "nul\0 escape\x1b[0m delete\x7f",
    *("x".join(sign * count for count in (2, 3, 5, 7, 17, 33, 130)) for sign in " \n=.-0a"),
]


def texts(description: Description, parsed: Collection[str]) -> list[str]:
    """Those, and some markers of each kind amid plain text."""
    kinds = defaultdict(list)
    for spelling, rule in description.all_rules().items():
        kinds[rule, spelling in parsed].append(spelling)
    chosen = (
        spelling
        for spellings in kinds.values()
        for spelling in spellings[:: len(spellings) // _MARKERS_OF_A_KIND + 1]
    )
    return [*TEXTS, *(f"{each}One{each}{each} two {each}\nthree" for each in chosen)]
