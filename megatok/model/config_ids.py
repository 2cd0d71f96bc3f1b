"""The token ids that a Hugging Face model's config and generation config hold."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from megatok.errors import ConfigError
from megatok.tokenizer.pruned.id_map import UNMAPPED

# The model cannot do without these ids. The last two are Whisper's, the `_index` ones XLM's.
_NEEDED = re.compile(
    r".*_token_(ids?|index)|(bos|eos|pad|unk|mask)_index|force_words_ids|lang_to_id|task_to_id"
)
# Lists of tokens or of phrases to avoid. An entry with a dropped token has nothing left to say.
_BANS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")

Rename = Callable[[int], int]


def named_ids(model: Any) -> set[int]:
    """Every id that a setting names."""
    found: set[int] = set()

    def note(old: int) -> int:
        found.add(old)
        return old

    for _, name, value in _settings(model):
        _renamed_setting(name, value, note)
    return found


def remapped_settings(model: Any, table: Sequence[int]) -> list[tuple[Any, str, Any]]:
    """Each config, setting name and new value. Nothing is changed yet."""

    def rename(old: int) -> int:
        if not 0 <= old < len(table):  # a default that names no row of this model
            return old
        if table[old] == UNMAPPED:
            raise KeyError(old)
        return table[old]

    changes = []
    for config, name, value in _settings(model):
        try:
            changes.append((config, name, _renamed_setting(name, value, rename)))
        except KeyError as error:
            raise ConfigError(
                f"The model's {name} holds the id {error}, which the id map lacks. Keep that "
                "token, or unset the setting first."
            ) from None
    return changes


def configs_of(model: Any) -> list[Any]:
    configs = [model.config, getattr(model, "generation_config", None)]
    configs.append(getattr(model.config, "text_config", None))
    return [config for config in configs if config is not None]


def _settings(model: Any) -> Iterator[tuple[Any, str, Any]]:
    for config in configs_of(model):
        for name, value in vars(config).items():
            if _NEEDED.fullmatch(name) or name in (*_BANS, "sequence_bias", "forced_decoder_ids"):
                yield config, name, value


def _renamed_setting(name: str, value: Any, rename: Rename) -> Any:
    if value is None:
        return None
    if name == "forced_decoder_ids":
        return [[position, _renamed(old, rename)] for position, old in value]
    if name == "sequence_bias" and isinstance(value, dict):
        return dict(_survivors([*value.items()], rename))
    if name in (*_BANS, "sequence_bias"):
        return _survivors(value, rename) or None  # generate() refuses an empty list
    return _renamed(value, rename)


def _survivors(entries: Sequence[Any], rename: Rename) -> list[Any]:
    survivors = []
    for entry in entries:
        try:
            survivors.append(_renamed(entry, rename))
        except KeyError:
            continue
    return survivors


def _renamed(value: Any, rename: Rename) -> Any:
    """`value` with every integer in it renamed. Biases are floats, and stay."""
    if isinstance(value, list | tuple):
        return type(value)(_renamed(each, rename) for each in value)
    if isinstance(value, dict):
        return {key: _renamed(each, rename) for key, each in value.items()}
    return rename(value) if type(value) is int else value
