"""What a saved folder gives stock AutoTokenizer: files with our ids, or files that it refuses."""

from collections.abc import Collection
from typing import Any

import msgspec

from megatok.errors import ExportError
from megatok.tokenizer.formats.tokenizer_json import PLAIN_CLASS, ROLES, Definition

KEPT_AS_TEXT = "megatok_kept_as_text"
"""In the config of `huggingface_files`: special tokens that those files parse, and we do not."""

# Beside the config.json of some models, such as Qwen2, transformers 5 takes the model's class,
# whichever we name. With this entry that class follows tokenizer.json. It lets no code run:
# for that, transformers reads only its caller's argument.
FOLLOW_THE_FILE = {"trust_remote_code": True}


def settled(
    files: dict[str, bytes], special_ids: Collection[int], *, for_prompts: bool
) -> dict[str, bytes]:
    """`huggingface_files`, with nothing left for a model's class to decide.

    `for_prompts` has all special tokens parsed: a server renders a prompt, and then encodes it.
    """
    config: Definition = msgspec.json.decode(files["tokenizer_config.json"])
    if for_prompts:
        config["split_special_tokens"] = False
        config.pop(KEPT_AS_TEXT, None)
    check_parsing(config)
    if config.get("tokenizer_class") == PLAIN_CLASS:
        # A model's class would also append its own token for each role that is not mentioned.
        config = dict.fromkeys(f"{role}_token" for role in ROLES) | config | FOLLOW_THE_FILE
        if for_prompts:
            files = files | {"tokenizer.json": _all_special(files["tokenizer.json"], special_ids)}
    return files | {"tokenizer_config.json": _as_json(config)}


def _all_special(definition: bytes, special_ids: Collection[int]) -> bytes:
    """Some may have been written as ordinary tokens, so that only they would be parsed."""
    parts = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
    added = msgspec.json.decode(parts.get("added_tokens", b"[]"))
    for token in added:
        token["special"] = token["id"] in special_ids
    return msgspec.json.encode(parts | {"added_tokens": added})


def check_parsing(config: Definition) -> None:
    if names := config.get(KEPT_AS_TEXT):
        raise ExportError(
            f"A text that spells {names[0]!r:.60} stays text here, while other special tokens are "
            "parsed, and Hugging Face's files have one switch for all. Build it with "
            "--special-tokens-in-text parse or literal."
        )


def refusal(reason: str) -> dict[str, bytes]:
    """With no file at all, transformers would make up a vocabulary from a model's config.

    The tokenizers library refuses a version that it does not know, and quotes it in its error.
    """
    definition = {"version": f"only megatok can load this tokenizer. {reason}", "added_tokens": []}
    return {"tokenizer.json": _as_json(definition), "tokenizer_config.json": b"{}"}


def _as_json(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value))
