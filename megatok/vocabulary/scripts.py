"""Which tokens belong to a set of writing systems, such as Cyrillic and Han."""

from collections.abc import Sequence
from functools import cache

import regex

from megatok.errors import ConfigError

_CONTINUATIONS = [bytes([byte]) for byte in range(0x80, 0xC0)]
_UNFINISHED = regex.compile(rb"(?:[\xe0-\xef][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{1,2})\Z")
_SHARED = regex.compile(r"common|inherited|unknown|zyyy|zinh|qaai|zzzz", regex.IGNORECASE)


class Scripts:
    """Allows only tokens that no text without a character of these scripts can give."""

    def __init__(self, names: Sequence[str]) -> None:
        members = "".join(map(_members, [names] if isinstance(names, str) else names))
        self._letter = regex.compile(rf"(?=[{members}])[\p{{L}}\p{{M}}]")  # vowel signs are marks
        self._own = regex.compile(f"[{members}]")
        self._foreign = regex.compile(rf"[^{members}\p{{Cn}}]")
        self._begins_only_own = cache(self._check_beginning)

    def allows(self, token: bytes) -> bool:
        """A letter of three or four bytes is built in steps, and those are allowed too."""
        if self._letter.search(token.decode(errors="replace")):
            return True
        unfinished = _UNFINISHED.search(token)
        return unfinished is not None and self._begins_only_own(unfinished[0])

    def _check_beginning(self, start: bytes) -> bool:
        completions = [start]
        for _ in range((4 if start[0] >= 0xF0 else 3) - len(start)):
            completions = [each + byte for each in completions for byte in _CONTINUATIONS]
        characters = b"".join(completions).decode(errors="replace")
        return bool(self._own.search(characters)) and not self._foreign.search(characters)


def _members(name: str) -> str:
    members = rf"\p{{Script={name}}}"
    try:
        is_script = regex.fullmatch(r"\w+", name) and regex.compile(members)
    except regex.error:
        is_script = None
    if not is_script or _SHARED.fullmatch(name):
        raise ConfigError(
            f"{name!r:.40} is no script of Unicode. Give names such as Cyrillic, Arabic, "
            "Devanagari or Hangul; Chinese is Han, and Japanese is Han Hiragana Katakana."
        )
    return members
