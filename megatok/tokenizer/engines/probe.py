"""Texts on which encoders tend to part ways. An engine must get all right to be used."""

PROBES = [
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
    *(f"x{sign * count}y" for sign in " \n=.-0a" for count in (2, 3, 5, 7, 17, 33, 130)),
]
