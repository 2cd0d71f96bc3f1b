"""Writing Hugging Face's `tokenizer.json` and `tokenizer_config.json`, without its libraries."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

import msgspec

from megatok.errors import ExportError
from megatok.tokenizer.core.codec import Roles
from megatok.tokenizer.formats.unigram_scores import with_exact_digits

Definition = dict[str, Any]

ROLES = ("bos", "eos", "unk", "cls", "sep", "mask", "pad")
SPACE_MARK = "\u2581"
"""What SentencePiece writes for a space."""
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
PLAIN_CLASS = "PreTrainedTokenizerFast"
_IRRELEVANT_TO_IDS = ("trim_offsets", "str_rep")
_AS_TEXT = "\ufdd0text\ufdd0"  # Unicode keeps this code point for a program's own use
_UNMARK = {"type": "Replace", "pattern": {"String": _AS_TEXT}, "content": ""}

# GPT-2's alphabet: printable bytes stand for themselves, and the others move up past U+00FF.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = [byte for byte in range(256) if byte not in _PRINTABLE]
_TO_ALPHABET = {byte: 256 + place for place, byte in enumerate(_MOVED)}
_FROM_ALPHABET = {shown: byte for byte, shown in _TO_ALPHABET.items()}
_FROM_ALPHABET |= dict.fromkeys(_MOVED, 0xFFFD)  # so that text outside the alphabet is noticed


class Exported(Protocol):
    """What `tokenizer_config.json` says of a tokenizer."""

    roles: Roles
    parse_special: bool
    suffix: tuple[int, ...]

    @property
    def inv_vocab(self) -> Mapping[int, Any]: ...

    @property
    def chat_template(self) -> str | None: ...

    @property
    def context(self) -> Any: ...


def spell_bytes(token: bytes) -> str:
    return token.decode("latin-1").translate(_TO_ALPHABET)


def unspell_bytes(token: str) -> bytes:
    """The bytes of a byte-level token. One that is not in the alphabet stands for its own text."""
    try:
        return token.translate(_FROM_ALPHABET).encode("latin-1")
    except UnicodeEncodeError:
        return token.removeprefix(_AS_TEXT).encode()


def byte_level(*, use_regex: bool) -> Definition:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": use_regex,
    }


def split_on(pattern: str, behavior: str = "Isolated") -> Definition:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def replacing(pattern: str, content: str) -> Definition:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def added_token(spelling: str, token_id: int, *, special: bool) -> Definition:
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": spelling, **exact, "special": special}


def define(model: Definition, *, specials: Mapping[str, int], **stages: Any) -> Definition:
    """A whole definition around `model`. `stages` are its normalizer, decoder and so on."""
    absent = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    added = [added_token(name, each, special=True) for name, each in specials.items()]
    return {
        "version": "1.0",
        **dict.fromkeys(absent),
        "added_tokens": sorted(added, key=lambda token: token["id"]),
        **stages,
        "model": model,
    }


def from_ranks(
    ids: Mapping[bytes, int], *, pattern: str | None, specials: Mapping[str, int]
) -> Definition:
    """tiktoken's algorithm as a merge list. `ids` is in rank order.

    tiktoken joins any two parts that make a token, and takes a word that is a token as it is.
    So every way to cut a token in two is a merge, and `ignore_merges` is on.

    A file holds each spelling once. A token that shares one with a special token gets a mark, which
    the decoder takes off. No text gives it then, so none must have done so before.
    """
    vocab = {spell_bytes(token): token_id for token, token_id in ids.items()}
    marked = {_AS_TEXT + name: vocab.pop(name) for name in specials if name in vocab}
    decoder = byte_level(use_regex=False)
    steps = [byte_level(use_regex=False)]
    if pattern:
        steps.insert(0, split_on(pattern))
    # Without a pattern, a whole text is one word, and could be taken for a special token.
    model = {"type": "BPE", "ignore_merges": pattern is not None, "merges": every_merge(vocab)}
    return define(
        model | {"vocab": vocab | marked | dict(specials)},
        specials=specials,
        pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
        decoder={"type": "Sequence", "decoders": [decoder, _UNMARK]} if marked else decoder,
    )


def every_merge(tokens: Collection[str]) -> list[tuple[str, str]]:
    """Each way to join two of `tokens` into a third, in the order of those."""
    return [
        (token[:cut], token[cut:])
        for token in tokens
        for cut in range(1, len(token))
        if token[:cut] in tokens and token[cut:] in tokens
    ]


def template(
    prefix: Mapping[str, int], suffix: Mapping[str, int], between: Mapping[str, int] | None = None
) -> Definition:
    """A post-processor with these tokens around a text. In a pair, `between` or the suffix."""
    between = suffix if between is None else between

    def row(names: Mapping[str, int], type_id: int) -> list[Definition]:
        return [{"SpecialToken": {"id": name, "type_id": type_id}} for name in names]

    first = [*row(prefix, 0), {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": [*first, *row(suffix, 0)],
        "pair": [
            *first,
            *row(between, 0),
            {"Sequence": {"id": "B", "type_id": 1}},
            *row(suffix, 1),
        ],
        "special_tokens": {
            name: {"id": name, "ids": [each], "tokens": [name]}
            for name, each in {**prefix, **between, **suffix}.items()
        },
    }


def stages(component: Definition | None) -> Iterator[Definition]:
    """The steps of a normalizer, pre-tokenizer or decoder, with sequences flattened."""
    if component and component["type"] == "Sequence":
        for step in next(value for value in component.values() if isinstance(value, list)):
            yield from stages(step)
    elif component:
        yield component


def essentials(value: Any) -> Any:
    """`value` without the unset fields that each version of the library adds to its files."""
    if isinstance(value, list):
        return [essentials(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        name: essentials(each)
        for name, each in value.items()
        if name not in _IRRELEVANT_TO_IDS
        and each is not None
        and each != ""
        and (each is not False or name == "strip_accents")  # there, unset means "if lower-cased"
    }


def encode(definition: Definition) -> bytes:
    if definition["model"].get("type") == "Unigram":
        definition = definition | {"model": with_exact_digits(definition["model"])}
    return msgspec.json.encode(definition)


def mended(definition: Definition) -> Definition:
    """With a decoder that gives back an added token such as `Chào`.

    The byte-level decoder takes a token for bytes if all its letters are in GPT-2's alphabet. So
    such tokens get a mark from outside the alphabet on their way through it.
    """
    steps = list(stages(definition.get("decoder")))
    spellings = [token["content"] for token in definition.get("added_tokens", ())]
    garbled = [each for each in spellings if unspell_bytes(each) != each.encode()]
    byte_level = [step for step in steps if step["type"] == "ByteLevel"]
    if not garbled or not byte_level or (steps != byte_level and steps[-1] != _UNMARK):
        return definition
    before_token = rf"\A(?=(?:{'|'.join(map(re.escape, garbled))})\z)"
    mark = replacing(before_token, _AS_TEXT)
    return definition | {"decoder": {"type": "Sequence", "decoders": [mark, *byte_level, _UNMARK]}}


def folder_files(
    tokenizer: Exported, definition: Definition | bytes, config: Definition | None = None
) -> dict[str, bytes]:
    """The two files for AutoTokenizer. `config` adds to, and overrides, what is derived here."""
    derived: Definition = {
        # A model's own class would rebuild the definition by its own rules.
        "tokenizer_class": PLAIN_CLASS,
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": not tokenizer.parse_special,
    }
    # transformers 4 would also give token_type_ids, which only a model like BERT takes.
    if tokenizer.roles.sep not in tokenizer.suffix:
        derived["model_input_names"] = ["input_ids", "attention_mask"]
    for role, token_id in tokenizer.roles.named().items():
        if role in ROLES:
            derived[f"{role}_token"] = tokenizer.inv_vocab[token_id]
    if named := tokenizer.context.named_templates:
        templates = {"default": tokenizer.chat_template, **named}
        derived["chat_template"] = [
            {"name": name, "template": source} for name, source in templates.items() if source
        ]
    elif tokenizer.chat_template:
        derived["chat_template"] = tokenizer.chat_template
    encoded = definition if isinstance(definition, bytes) else encode(mended(definition))
    return {
        "tokenizer.json": encoded,
        "tokenizer_config.json": msgspec.json.format(msgspec.json.encode(derived | (config or {}))),
    }


def standard_config(files: Mapping[str, bytes]) -> Definition:
    """The config among `huggingface_files`, which must need no code but the libraries' own."""
    config: Definition = msgspec.json.decode(files["tokenizer_config.json"])
    is_plain = "auto_map" not in config and config.get("tokenizer_class") == PLAIN_CLASS
    if not is_plain or "tokenizer.json" not in files:
        raise ExportError("Its base needs Python code, and is no plain tokenizer.json to build on.")
    return config


def standard_form(files: Mapping[str, bytes]) -> tuple[Definition, Definition]:
    """The definition and the settings that name no token, to build another tokenizer's on."""
    config = standard_config(files)
    settings = {
        name: value
        for name, value in config.items()
        if value is None or not (name.endswith("_token") or name == "chat_template")
    }
    return msgspec.json.decode(files["tokenizer.json"]), settings
