"""Hold the counted words against the reference's, with every code point in several contexts.

Run it after a change to megatok/vocabulary/words/, or with a new tokenizers or regex:

    python -m scripts.word_sweep [PATTERN ...]
"""

import sys

import regex

from megatok.tokenizer.engines.texts import Texts
from megatok.vocabulary.words.counts import count_in
from megatok.vocabulary.words.splitting import Splitting
from tests.words import ONE_NAME_EACH, reference_words, untrained

CONTEXTS = "a{0}a A{0}Aa{0}1{0}!{0}  {0}\n{0} b'{0}a 猫{0}\n"
CODE_POINTS_AT_ONCE = 4096


def texts_from(first: int) -> list[str]:
    """Code points that are private, or that no Unicode here assigns, get one context."""
    characters = "".join(map(chr, range(first, first + CODE_POINTS_AT_ONCE)))
    assigned = regex.findall(r"[^\p{Cn}\p{Co}\p{Cs}]", characters)
    others = "".join(regex.findall(r"[\p{Cn}\p{Co}]", characters))
    return [f"!{others}!", *map(CONTEXTS.format, assigned)]


def main() -> int:
    failures = 0
    for pattern in sys.argv[1:] or ONE_NAME_EACH:
        splitting, library = Splitting.named(pattern), untrained(pattern)
        for first in range(0, sys.maxunicode + 1, CODE_POINTS_AT_ONCE):
            texts = texts_from(first)
            ours = count_in([Texts.of(texts)], splitting, table_bytes=1 << 30).as_dict()
            if different := ours.items() ^ reference_words(library, texts).items():
                failures += 1
                print(f"{pattern}, from U+{first:04X}: {sorted(different)[:5]!a:.300}")
        print(f"{pattern}: swept")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
