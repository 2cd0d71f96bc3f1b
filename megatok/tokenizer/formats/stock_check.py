"""Whether stock AutoTokenizer gets a tokenizer's ids and text from its saved folder."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatok.errors import ExportError, MegatokError
from megatok.io.files import existing_path, output_path, read_bytes
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.formats import saved_folder
from megatok.tokenizer.formats.published_rules import load_published
from megatok.tokenizer.formats.tokenizer_json import PLAIN_CLASS
from megatok.tokenizer.formats.transformers_folder import load_exported

Prompt = Callable[..., Any]
"""A tokenizer's `apply_chat_template`."""

_TEXTS = (
    "",
    "Hello, world!",
    " It's 2024, or 1234567.50  \n\n\tfor x_y in z:\r\n",
    "  two  spaces  ",
    "Съешь 東京 café cafe\u0301 \ufb01n 🦊",
    "-" * 37 + "0" * 21,
)
_AROUND_A_MARKER = ("{0}", "one{0}two", " one {0} two", "{0}{0}\n")
_CONVERSATION = [
    {"role": "user", "content": "Is it 2024?"},
    {"role": "assistant", "content": "No."},
    {"role": "user", "content": "Why?"},
]
_SAMPLES = 24
_CLASSES_THAT_FOLLOW_THE_FILE = (PLAIN_CLASS, "TokenizersBackend")


@dataclass(frozen=True)
class Difference:
    text: str
    ids: list[int]
    stock_ids: list[int] | None
    """None if AutoTokenizer fails on the text."""


@dataclass(frozen=True)
class Misreading:
    text: str
    stock_text: str
    """What AutoTokenizer decodes the text's ids to."""


@dataclass(frozen=True)
class Comparison:
    """What AutoTokenizer makes of a folder."""

    needs_remote_code: bool
    probes: int
    differences: list[Difference]
    decoded_otherwise: list[Misreading]
    notes: list[str]
    """The causes of differences, as far as they are known, and what else a server should know."""


def compare(tokenizer: Codec, folder: Path, prompt: Prompt) -> Comparison:
    """Load `folder` and encode and decode probe texts."""
    stock, encoded = load_exported(folder), dict(_encoded_texts(tokenizer))
    texts = [_probe(stock, text, ids) for text, ids in encoded.items()]
    prompts = [_probe(stock, *each, add_special_tokens=False) for each in _encoded_prompt(prompt)]
    differences = [each for each in (*texts, *prompts) if each]

    notes = []
    differing = " ".join(each.text for each in differences)
    if stock.chat_template and any(name in differing for name in tokenizer.control_tokens()):
        notes.append(
            "For the sake of the chat template, AutoTokenizer parses every special token that a "
            "text spells."
        )
    ordinary = {each for each, token in stock.added_tokens_decoder.items() if not token.special}
    if names := [name for name, each in tokenizer.control_tokens().items() if each in ordinary]:
        notes.append(
            f"AutoTokenizer parses all special tokens or none, so it has {names[0]!r} and the like "
            "as ordinary ones, which skip_special_tokens keeps. To have them special, build with "
            "--special-tokens-in-text parse."
        )
    misreadings = list(_misreadings(tokenizer, stock, encoded))
    probes = len(texts) + len(prompts)
    has_code = "auto_map" in saved_folder.huggingface_config(folder)
    return Comparison(has_code, probes, differences, misreadings, notes)


def published_differences(tokenizer: Codec, path: Path) -> list[Difference]:
    """The probe texts for which the tokenizer.json at `path` gives other ids."""
    published = load_published(path)
    published.encode_special_tokens = not tokenizer.parse_special
    has_edges = bool(tokenizer.prefix or tokenizer.suffix)
    found = (
        Difference(text, ids, published.encode(text, add_special_tokens=has_edges).ids)
        for text, ids in _encoded_texts(tokenizer)
    )
    return [each for each in found if each.ids != each.stock_ids]


def check_beside_model(
    tokenizer: Codec, files: dict[str, bytes], folder: str | os.PathLike[str]
) -> None:
    """Refuse a folder in which a model's config would make AutoTokenizer give other ids."""
    config = existing_path(output_path(folder) / "config.json")
    if config is None:
        return
    with tempfile.TemporaryDirectory() as trial:
        path = saved_folder.write(files | {config.name: read_bytes(config)}, trial)
        try:
            beside = load_exported(path)
        except ExportError:  # whoever tries to load it is told
            return
        if type(beside).__name__ in _CLASSES_THAT_FOLLOW_THE_FILE:
            return
        (path / config.name).unlink()
        alone = load_exported(path)
    for text, _ in _encoded_texts(tokenizer):
        if _stock_ids(beside, text) != _stock_ids(alone, text):
            raise ExportError(
                f"Because of {config}, AutoTokenizer would take this tokenizer for a "
                f"{type(beside).__name__}, and give other ids for {text!r:.60}. Save it in a "
                "folder of its own."
            )


def _encoded_texts(tokenizer: Codec) -> Iterator[tuple[str, list[int]]]:
    """Prose, runs of the vocabulary's own tokens, and some of its markers of each kind."""
    plain = [each for each in tokenizer.inv_vocab if each not in tokenizer.special_ids]
    spread = plain[:: len(plain) // (_SAMPLES * 8) + 1]
    runs = [tokenizer.detokenize(spread[start::_SAMPLES]) for start in range(_SAMPLES)]
    markers = sorted(tokenizer.all_markers(), key=tokenizer.all_markers().__getitem__)
    with_role = [tokenizer.inv_vocab[each] for each in tokenizer.roles.named().values()]
    beyond_ascii = [marker for marker in markers if not marker.isascii()]
    chosen = [*with_role, *markers[:_SAMPLES], *markers[-_SAMPLES:], *beyond_ascii[:_SAMPLES]]
    marked = [frame.format(marker) for marker in chosen for frame in _AROUND_A_MARKER]
    for text in dict.fromkeys([*_TEXTS, *runs, *marked]):
        try:
            yield text, tokenizer.tokenize(text)
        except MegatokError:  # a small vocabulary cannot spell every text
            continue


def _misreadings(tokenizer: Codec, stock: Any, texts: Iterable[str]) -> Iterator[Misreading]:
    """Of the texts that `tokenizer` decodes back, those that AutoTokenizer does not."""
    for text in texts:
        ids = tokenizer.tokenize(text, bos=False, eos=False)
        if tokenizer.detokenize(ids) == text and (decoded := stock.decode(ids)) != text:
            yield Misreading(text, decoded)


def _encoded_prompt(prompt: Prompt) -> list[tuple[str, list[int]]]:
    try:
        return [(prompt(_CONVERSATION, tokenize=False), prompt(_CONVERSATION))]
    except MegatokError:  # there is no template, or it wants another kind of conversation
        return []


def _probe(stock: Any, text: str, ids: list[int], **options: Any) -> Difference | None:
    stock_ids = _stock_ids(stock, text, **options)
    return None if stock_ids == ids else Difference(text, ids, stock_ids)


def _stock_ids(stock: Any, text: str, **options: Any) -> list[int] | None:
    try:
        return list(stock(text, verbose=False, **options).input_ids)
    except Exception:  # tokenizers raises no narrower class
        return None
