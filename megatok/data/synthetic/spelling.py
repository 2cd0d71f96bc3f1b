"""Other ways to write the symbols: short forms, and tokens of a pretrained vocabulary."""

from collections.abc import Collection, Mapping
from string import ascii_lowercase

from megatok.errors import ConfigError
from megatok.tokenizer.symbolic import SymbolicTokenizer


def short_forms(symbols: SymbolicTokenizer) -> list[str]:
    """By id: a letter, a digit, `$`, `.` or `_`. Longer forms stand in brackets."""
    words = [f"[V{place}]" for place in range(symbols.num_vocab)]
    words[:26] = ascii_lowercase[: symbols.num_vocab]
    values = range(symbols.first_number, symbols.first_number + symbols.num_numbers)
    return [*words, *(f"{value}" if value < 10 else f"[{value}]" for value in values), *"$._"]


def borrowed_ids(
    symbols: SymbolicTokenizer, vocab: Mapping[str, int], *, reserved: Collection[int]
) -> list[int]:
    """A different id of `vocab` for each symbol: its short form's, or else that of some word."""
    usable = {token: each for token, each in vocab.items() if each not in reserved}
    own = [usable.pop(form.strip("[]"), None) for form in short_forms(symbols)]
    spare = sorted((each for token, each in usable.items() if token.isalpha()), reverse=True)
    if own.count(None) > len(spare):
        raise ConfigError(
            f"The pretrained vocabulary has ids for only {len(own) - own.count(None) + len(spare)} "
            f"of the {len(own)} symbols. Lower num_vocab."
        )
    return [spare.pop() if each is None else each for each in own]
