"""Whether stock AutoTokenizer gets a tokenizer's ids and text from its saved folder."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatok.errors import ExportError, MegatokError
from megatok.io.files import existing_path
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.formats.published_rules import load_published
from megatok.tokenizer.formats.saved_folder import huggingface_config
from megatok.tokenizer.formats.transformers_folder import load_exported

logger = logging.getLogger("megatok")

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
    settings = huggingface_config(folder)
    written = settings.get("tokenizer_class", "")
    if differences and type(stock).__name__ not in (written, "TokenizersBackend"):
        notes.append(
            f"Because of the config.json there, AutoTokenizer takes it for a "
            f"{type(stock).__name__}. Keep the tokenizer in a folder of its own."
        )
    if any(prompts) and stock.split_special_tokens:
        notes.append(
            "The chat template writes special tokens, which AutoTokenizer reads as plain text, as "
            "it must in documents. For serving, build with --special-tokens-in-text parse."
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
    return Comparison("auto_map" in settings, probes, differences, misreadings, notes)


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


def warn_of_differences(tokenizer: Codec, folder: Path, prompt: Prompt) -> None:
    """Compare only where there is cause to, since importing transformers takes seconds."""
    settings = huggingface_config(folder)
    splits_prompts = settings.get("split_special_tokens") and settings.get("chat_template")
    if not (splits_prompts or existing_path(folder / "config.json")):
        return
    try:
        comparison = compare(tokenizer, folder, prompt)
    except ExportError:  # whoever tries to load it is told
        return
    if comparison.differences:
        logger.warning(
            "From %s, stock AutoTokenizer gets other ids for %.60r. %s",
            folder,
            comparison.differences[0].text,
            " ".join(comparison.notes),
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
    try:
        stock_ids = stock(text, verbose=False, **options).input_ids
    except Exception:  # tokenizers raises no narrower class
        stock_ids = None
    return None if stock_ids == ids else Difference(text, ids, stock_ids)
