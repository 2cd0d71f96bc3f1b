"""A character vocabulary in Hugging Face's files: writing them, and reading what others wrote."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from megatok.errors import FileError, library_failure
from megatok.io.files import read_json, read_text
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.tokenizer_json import Definition

logger = logging.getLogger("megatok")

T = TypeVar("T")
Options = dict[str, Any]
"""Arguments for CharacterTokenizer."""

VOCABULARY, DEFINITION = "vocab.json", "tokenizer.json"
BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
_ROLES = [f"{role}_token" for role in tokenizer_json.ROLES]
_REMEDY = "Check the path and the tokenizer type."
_NO_LIMIT = 10**20  # transformers writes 1e30 for "no maximum length"


class _Token(msgspec.Struct):
    content: str
    id: int | None = None
    special: bool = False


class _Model(msgspec.Struct):
    vocab: dict[str, int]
    type: str = "BPE"
    merges: list[Any] = []
    unk_token: str | None = None
    byte_fallback: bool = False


class _Definition(msgspec.Struct):
    model: _Model
    added_tokens: list[_Token] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None
    post_processor: dict[str, Any] | None = None


class _Config(msgspec.Struct):
    added_tokens_decoder: dict[int, _Token] = {}
    additional_special_tokens: list[str | _Token] | None = None
    extra_special_tokens: list[str | _Token] | dict[str, Any] | None = None
    chat_template: str | None = None
    model_max_length: float | None = None
    padding_side: str = "right"
    split_special_tokens: bool = False


def define(tokenizer: Tokenizer, between: Sequence[int], *, byte_fallback: bool) -> Definition:
    """Byte-pair encoding without merges leaves each character a token."""
    model = {
        "type": "BPE",
        "unk_token": tokenizer.inv_vocab[tokenizer.roles.named()["unk"]],
        "fuse_unk": False,
        "byte_fallback": byte_fallback,
        "vocab": tokenizer.vocab,
        "merges": [],
    }
    edges = (tokenizer.prefix, tokenizer.suffix, between)
    template = ({tokenizer.inv_vocab[each]: each for each in ids} for ids in edges)
    decoders = [{"type": "Fuse"}]
    if byte_fallback:
        decoders.insert(0, {"type": "ByteFallback"})
    return tokenizer_json.define(
        model,
        specials={},
        added_tokens=[
            tokenizer_json.added_token(token, each, special=each in tokenizer.special_ids)
            for token, each in sorted(tokenizer.markers.items(), key=lambda marker: marker[1])
        ],
        post_processor=tokenizer_json.template(*template),
        decoder={"type": "Sequence", "decoders": decoders},
    )


def read_file(path: Path) -> Options:
    """What one file says: a token-to-id object, or a `tokenizer.json`."""
    content = read_json(path, dict[str, Any], remedy=_REMEDY)
    if not isinstance(content.get("model"), dict):
        return {"vocab": _converted(content, dict[str, int], path)}
    definition = _converted(content, _Definition, path)
    _refuse_other_kinds(definition, path)
    model = definition.model
    options: Options = {"vocab": model.vocab, "byte_fallback": model.byte_fallback}
    options |= {"unk_token": model.unk_token} if model.unk_token else {}
    options |= _template_options(definition.post_processor, path)
    _add_tokens(options, definition.added_tokens, path)
    return options


def read_with_settings(path: Path) -> Options:
    """What a vocabulary file, or the one in a folder, and the files beside it say."""
    path = _vocabulary_in(path) if path.is_dir() else path
    prefix = path.name.removesuffix(VOCABULARY).removesuffix(DEFINITION)
    options = read_file(path)

    def beside(name: str) -> Path | None:
        found = path.with_name(prefix + name)
        return found if found != path and found.exists() else None

    if found := beside(DEFINITION):
        described = read_file(found)
        extras = [_Token(token, each) for token, each in described["vocab"].items()]
        options = described | options
        _give_ids(options["vocab"], extras, found)
    if (found := beside("merges.txt")) and _has_merges(found):
        raise FileError(f"{path} has merges beside it. Load it as a GPT2BPETokenizer.")
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if found := beside(name):
            _apply_config(options, found)
    if found := beside("added_tokens.json"):
        added = read_json(found, dict[str, int], remedy=_REMEDY)
        _add_tokens(options, [_Token(token, each) for token, each in added.items()], found)
    if found := beside("chat_template.jinja"):
        options["chat_template"] = read_text(found)
    roles = [options.get(role) for role in _ROLES]
    special = options.get("additional_special_tokens", [])
    return options | {"additional_special_tokens": [each for each in special if each not in roles]}


def warn_of_unreachable(tokens: Iterable[str], source: Path) -> None:
    if long := sorted(token for token in tokens if len(token) > 1):
        logger.warning(
            "%s holds %d tokens of several characters, such as %r, that no text will give. Name "
            "them as special or added tokens, or check that this is a character vocabulary.",
            source,
            len(long),
            long[0][:60],
        )


def _has_merges(path: Path) -> bool:
    return any(line and not line.startswith("#version") for line in read_text(path).splitlines())


def _vocabulary_in(folder: Path) -> Path:
    for pattern in (VOCABULARY, DEFINITION, f"*-{VOCABULARY}", f"*-{DEFINITION}"):
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            names = " and ".join(path.name for path in found)
            raise FileError(f"{folder} holds {names}. Give the path of the one to load.")
        if found:
            return found[0]
    raise FileError(f"{folder} holds neither {VOCABULARY} nor {DEFINITION}. Check the path.")


def _refuse_other_kinds(definition: _Definition, path: Path) -> None:
    split = definition.pre_tokenizer
    if definition.model.merges or definition.model.type not in ("BPE", "WordLevel"):
        found = "tokens made of several characters"
    elif definition.normalizer:
        found = "a normalizer"
    elif split and (split.get("type"), split.get("behavior")) != ("Split", "Isolated"):
        found = "a pre-tokenizer that changes the text"
    else:
        return
    raise FileError(f"{path} has {found}. Load it as a HuggingFaceTokenizer.")


def _template_options(processor: Definition | None, path: Path) -> Options:
    """The options that give this post-processor: at most one token in each of three places."""
    if processor is None:
        return {}
    try:
        single, pair = _around_texts(processor["single"]), _around_texts(processor["pair"])
        places = dict(zip(("bos", "sep", "eos"), pair, strict=True))
        fits = single == [places["bos"], places["eos"]] and max(map(len, pair)) <= 1
    except (KeyError, TypeError, ValueError):
        fits = False
    if not fits:
        raise FileError(
            f"{path} has a template other than [BOS] A [SEP] B [EOS] or a part of that. "
            "Load it as a HuggingFaceTokenizer."
        )
    used = {role: tokens[0] for role, tokens in places.items() if tokens}
    return {f"add_{role}": True for role in used} | {f"{role}_token": used[role] for role in used}


def _around_texts(template: Sequence[Definition]) -> list[list[str]]:
    places: list[list[str]] = [[]]
    for part in template:
        if "Sequence" in part:
            places.append([])
        else:
            places[-1].append(part["SpecialToken"]["id"])
    return places


def _apply_config(options: Options, path: Path) -> None:
    content = read_json(path, dict[str, Any], remedy=_REMEDY)
    config = _converted(content, _Config, path)
    roles = {role: content[role] for role in _ROLES if content.get(role)}
    for role, token in _converted(roles, dict[str, str | _Token], path).items():
        # A token that the template uses stays, whatever role the config gives it.
        if not options.get(f"add_{role.removesuffix('_token')}"):
            options[role] = _spelling(token)
    listed = config.added_tokens_decoder.items()
    _add_tokens(options, [_Token(each.content, at, each.special) for at, each in listed], path)
    extra = config.extra_special_tokens if isinstance(config.extra_special_tokens, list) else []
    special = [*(config.additional_special_tokens or []), *extra]
    _add_tokens(options, [_Token(_spelling(each), special=True) for each in special], path)
    limit = config.model_max_length
    options |= {
        "chat_template": config.chat_template,
        "model_max_length": int(limit) if limit and limit < _NO_LIMIT else None,
        "padding_side": config.padding_side,
        "parse_special": not config.split_special_tokens,
    }


def _spelling(token: str | _Token) -> str:
    return token if isinstance(token, str) else token.content


def _add_tokens(options: Options, tokens: Sequence[_Token], path: Path) -> None:
    _give_ids(options["vocab"], tokens, path)
    for token in tokens:
        kind = "additional_special_tokens" if token.special else "added_tokens"
        options.setdefault(kind, []).append(token.content)


def _give_ids(vocab: dict[str, int], tokens: Iterable[_Token], path: Path) -> None:
    """Enter the tokens that `vocab` lacks. One whose id is taken is left to be appended."""
    taken = set(vocab.values())
    for token in tokens:
        if token.content in vocab or token.id is None:
            continue
        if token.id in taken:
            message = "%s gives %r the id %d, which another token has. It gets a new one."
            logger.warning(message, path, token.content, token.id)
        else:
            vocab[token.content] = token.id
            taken.add(token.id)


def _converted(content: Mapping[str, Any], shape: type[T], path: Path) -> T:
    with library_failure(FileError, f"{path} is damaged, or not a character tokenizer's", _REMEDY):
        return msgspec.convert(content, shape, str_keys=True)
