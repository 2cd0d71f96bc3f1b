"""Every tokenizer option, with its default, its help and its flags."""

import difflib
import logging
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import wraps
from typing import Any, Literal, Self, get_type_hints

import msgspec

from megatok.checks import has_surrogates, whole_number
from megatok.errors import ConfigError
from megatok.io.locations import Location, locate

logger = logging.getLogger("megatok")


def _option(default: Any, help: str, *, flags: Sequence[str] | None = None, least: int = 0) -> Any:
    """`flags` replaces the flag that the field's name would give. `least` bounds a number."""
    return field(default=default, metadata={"help": help, "flags": flags, "least": least})


def _recording_keywords(cls: Any) -> Any:
    """Have the constructor note in `given_options` which keywords it was called with."""
    construct = cls.__init__

    @wraps(construct)
    def record(self: Any, **options: Any) -> None:
        construct(self, **{"given_options": list(options), **options})

    cls.__init__ = record
    return cls


@_recording_keywords
@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    """The options of `build_tokenizer`. Those that Megatron has keep its names and defaults."""

    tokenizer_type: str | None = _option(
        None, "the kind of tokenizer; a saved folder knows its own"
    )
    tokenizer_model: str | None = _option(None, "a file, folder, Hub name or URL")
    tokenizer_revision: str | None = _option(None, "the branch, tag or commit of a Hub name")
    megatron_compat: Literal["legacy", "core"] | None = _option(
        None, "whose ids to give: legacy is Megatron up to 0.16 (the default), core its successor"
    )
    special_tokens_in_text: Literal["auto", "parse", "literal"] = _option(
        "auto", "whether text that spells a control token gets its id; auto does as Megatron"
    )
    trust_remote_code: bool = _option(False, "run Python code that comes with a tokenizer")
    engine: Literal["auto", "reference"] = _option(
        "auto", "whether tokenize_batch may use a faster engine", flags=[]
    )

    vocab_size: int | None = _option(None, "the size of a TikToken or Null vocabulary", least=1)
    vocab_file: str | None = _option(None, "vocab.json for GPT-2, or vocab.txt for BERT")
    merge_file: str | None = _option(None, "merges.txt for GPT-2")
    vocab_extra_ids: int = _option(0, "the number of T5 sentinels to append")
    special_tokens: Sequence[str] | None = _option(
        None,
        "Megatron's special tokens, which only some types read",
        flags=["--tokenizer-special-tokens", "--special-tokens"],
    )
    chat_template: str | None = _option(None, "a Jinja chat template, or a file that holds one")

    add_tokens: Sequence[str] | None = _option(None, "tokens to append to any tokenizer")
    add_tokens_file: Sequence[str] | None = _option(None, "more: one a line, or a .json list")
    add_special_tokens: Sequence[str] | None = _option(None, "special tokens to append after them")
    add_special_tokens_file: Sequence[str] | None = _option(None, "more of those, likewise")
    rename_tokens: Sequence[str] | None = _option(
        None, "OLD=NEW pairs: new spellings for reserved tokens, which keep their ids"
    )

    eod_token: str | None = _option(None, "the token that ends a document")
    bos_token: str | None = _option(None, "the token that begins a text")
    eos_token: str | None = _option(None, "the token that ends a text, and stops generation")
    pad_token: str | None = _option(None, "the token that fills up rows")

    make_vocab_size_divisible_by: int = _option(128, "pad each rank's share to this", least=1)
    tensor_model_parallel_size: int = _option(1, "the number of ranks that share it", least=1)
    padded_vocab_size: int | None = _option(None, "the padded size, if already fixed", least=1)
    pad_vocab_size: bool = _option(
        True, "do not pad", flags=["--no-pad-vocab-size", "--disable-pad-vocab-size"]
    )
    rank: int | None = _option(None, "only rank 0 logs", flags=[])

    tiktoken_pattern: str | None = _option(None, "a regex, or a name such as v1, v2 or llama3")
    tiktoken_num_special_tokens: int = _option(1000, "the number of ids kept for special tokens")
    tiktoken_special_tokens: Sequence[str] | None = _option(None, "the names of the first of those")

    tokenizer_hf_no_use_fast: bool = _option(False, "ask transformers for its Python tokenizer")
    tokenizer_hf_no_include_special_tokens: bool = _option(
        False, "leave out the tokens that a Hugging Face tokenizer puts around a text"
    )
    tokenizer_hf_rules: Literal["auto", "file", "transformers"] = _option(
        "auto",
        "whom to follow where tokenizer.json and transformers' class differ; auto is the file if "
        "it is byte-level",
    )
    null_tokenizer_eod_id: int | None = _option(None, "NullTokenizer's eod, if not its last id")
    null_tokenizer_pad_id: int = _option(-1, "NullTokenizer's pad; -1 is none", least=-1)

    tokenizer_prompt_format: str | None = _option(None, "MultimodalTokenizer's prompt format")
    sft_tokenizer_prompt_format: str = _option("nemotron-h-aligned", "SFTTokenizer's prompt format")
    image_tag_type: str = _option("", "the tags around <image>: nvlm, internvl or none")
    force_system_message: bool = _option(False, "put the prompt format's own system turn first")

    base_tokenizer_type: str | None = _option(
        None, "the type under a wrapper type (default: HuggingFaceTokenizer)"
    )
    motion_codebook_size: int | None = _option(None, "the number of codes per level", least=1)
    motion_levels: int = _option(1, "the number of residual codebooks", least=1)
    motion_level_sizes: Sequence[int] | None = _option(
        None, "in place of those two: the number of codes on each level"
    )
    motion_participants: Sequence[str] | None = _option(None, "participants, who get a token each")
    motion_spelling: str = _option(
        "default",
        "how code 7 is spelled: default is <motion_7>, raw <M7>, and motiongpt <motion_id_7>; "
        "or a pattern such as <audio_{}>",
    )
    motion_markers: Sequence[str] | None = _option(
        None, "for a pattern: the tokens that begin and end a span, and perhaps hide a code"
    )
    pruned_id_map: str | None = _option(None, "a JSON file that maps the base's ids to new ones")
    pruned_unmapped: Literal["error", "unknown", "shared", "resplit"] = _option(
        "error", "what becomes of a base id that the map lacks"
    )
    symbolic_num_vocab: int = _option(26, "SymbolicTokenizer's number of words", least=1)
    symbolic_num_numbers: int = _option(5, "SymbolicTokenizer's number of number tokens")
    symbolic_first_number: int = _option(0, "the value of its first number token")

    # Megatron's flags that megatok has no use for. They parse, and are warned about or refused.
    legacy_tokenizer: bool = _option(False, "the same as --megatron-compat legacy")
    metadata_path: str | None = _option(
        None, "Megatron's tokenizer metadata file", flags=["--tokenizer-metadata"]
    )
    use_gigatoken: bool = _option(False, "no effect: preprocess picks its engine by --engine")
    tokenizer_sentencepiece_legacy: bool = _option(False, "refused: it leaves no eod token")
    tokenizer_sentencepiece_ignore_extra_whitespaces: bool = _option(
        True,
        "refused: it loses characters",
        flags=[
            "--no-tokenizer-sentencepiece-ignore-extra-whitespaces",
            "--disable-tokenizer-sentencepiece-ignore-extra-whitespaces",
        ],
    )

    given_options: Sequence[str] | None = field(
        default=None, compare=False, repr=False, metadata={"flags": [], "least": 0}
    )
    """The options that were named, be it with their default. It is filled in by itself."""

    def __post_init__(self) -> None:
        for option in fields(self):
            value = _checked(option.name, getattr(self, option.name), option.metadata["least"])
            object.__setattr__(self, option.name, value)
        if self.legacy_tokenizer:
            if self.megatron_compat == "core":
                raise ConfigError("legacy_tokenizer contradicts megatron_compat core. Drop one.")
            object.__setattr__(self, "megatron_compat", "legacy")

    @classmethod
    def of(cls, args: object) -> Self:
        """The config in a dict, or in any object with attributes, such as Megatron's Namespace."""
        if isinstance(args, cls):
            return args
        known = [*OPTION_TYPES, *_ALIASES]
        if isinstance(args, Mapping):
            for name in args.keys() - known:
                close = difflib.get_close_matches(str(name), known, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else "See megatok.TokenizerConfig."
                raise ConfigError(f"{name!r} is not a tokenizer option. {hint}")
            given = dict(args)
        elif isinstance(args, str | bytes | os.PathLike) or args is None:
            raise ConfigError(
                f"Expected a Namespace, dict or TokenizerConfig, but found {args!r}. "
                "For a path, pass {'tokenizer_model': path}."
            )
        else:
            given = {name: _attribute(args, name) for name in known}
        values = {_ALIASES.get(name, name): v for name, v in given.items() if v is not None}
        if not isinstance(args, Mapping):  # another parser leaves no record of what was typed
            values.setdefault("given_options", None)
        return cls(**values)

    def given(self) -> set[str]:
        """The names of the options that are not at their defaults."""
        return {
            option.name
            for option in fields(self)
            if option.compare and getattr(self, option.name) not in (option.default, ())
        }

    def was_given(self, name: str) -> bool | None:
        """Whether an option was named. None if it has its default, and there is no telling."""
        if name in self.given():
            return True
        return None if self.given_options is None else name in self.given_options

    def required(self, name: str) -> Any:
        """The value of an option that this type cannot do without."""
        value = getattr(self, name)
        if value is None:
            raise ConfigError(f"{self.tokenizer_type} needs {name} (--{name.replace('_', '-')}).")
        return value

    def location(self, name: str) -> Location:
        """Where the files lie that a required option names."""
        return locate(self.required(name), revision=self.tokenizer_revision)

    def parses_special(self, *, auto: bool) -> bool:
        choice = self.special_tokens_in_text
        return auto if choice == "auto" else choice == "parse"


OPTION_TYPES = get_type_hints(TokenizerConfig)

# The names that other versions of Megatron's parser store these options under.
_ALIASES = {"tokenizer_metadata": "metadata_path", "tokenizer_special_tokens": "special_tokens"}
ROLE_OPTIONS = {role: f"{role}_token" for role in ("eod", "bos", "eos", "pad")}
TOKEN_FILE_OPTIONS = ("add_tokens_file", "add_special_tokens_file")
PADDING_OPTIONS = (
    "make_vocab_size_divisible_by",
    "tensor_model_parallel_size",
    "padded_vocab_size",
    "pad_vocab_size",
)


def _attribute(args: object, name: str) -> Any:
    """None for a program's own option of the same name, such as `add_special_tokens=True`."""
    value = getattr(args, name, None)
    if name == "engine" and value != "reference":
        return None
    if name in ROLE_OPTIONS.values() and not isinstance(value, str):
        return None
    if name in ("add_tokens", "add_special_tokens") and not isinstance(value, list | tuple):
        if isinstance(value, str):
            logger.warning("%s is %.60r, and no list of tokens: ignored.", name, value)
        return None
    return value


def _checked(name: str, value: Any, least: int) -> Any:
    if name in TOKEN_FILE_OPTIONS and value is not None:
        files = value if isinstance(value, list | tuple) else [value]
        value = [os.fspath(file) if isinstance(file, os.PathLike) else file for file in files]
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
        value = whole_number(name, value, least=least)
    elif name == "rename_tokens" and isinstance(value, Mapping):
        value = [f"{old}={new}" for old, new in value.items()]
    texts = value if isinstance(value, list | tuple) else [value]
    names_tokens = name in (*ROLE_OPTIONS.values(), "rename_tokens")
    if names_tokens and any(has_surrogates(str(text)) for text in texts):
        raise ConfigError(f"{name} is {value!r:.60}, which is not UTF-8 text.")
    try:
        value = msgspec.convert(value, OPTION_TYPES[name])
    except msgspec.ValidationError as error:
        expected = str(OPTION_TYPES[name]).replace("typing.", "").replace("collections.abc.", "")
        raise ConfigError(f"{name} is {value!r}, but must be {expected}.") from error
    return tuple(value) if isinstance(value, list) else value
