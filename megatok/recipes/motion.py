"""Motion tokens for a transformers tokenizer and model, under the names that scripts use."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from megatok.errors import ConfigError, FileError, MismatchError, first_line, import_extra
from megatok.tokenizer.formats.transformers_folder import extra_tokens_name, load_transformers
from megatok.tokenizer.motion.spelling import (
    RAW_BEGIN,
    RAW_END,
    RAW_PAD,
    check_motiongpt_size,
    participant_tokens,
    spell,
)

__all__ = [
    "apply_gradient_mask",
    "build_special_tokens",
    "ensure_tokenizer_has_motion_tokens",
    "get_motion_token_info",
    "setup_model_and_tokenizer",
    "setup_model_and_tokenizer_raw",
]

_RAW_CODE = re.compile(r"<M(0|[1-9][0-9]{0,17})>")


def build_special_tokens(
    codebook_size: int, unique_pids: Iterable[str | int] | None = None
) -> list[str]:
    """The markers, the codes, the task tokens and the mask, then any participants."""
    return spell("default", codebook_size).in_order + participant_tokens(unique_pids)


def ensure_tokenizer_has_motion_tokens(
    tokenizer: Any,
    motion_tokens: Iterable[str],
    *,
    whole_codebook: bool = True,
    replace_pad_token: bool = False,
) -> int:
    """Add `<PAD>`, `<M_START>`, `<M_END>` and `motion_tokens`. Returns how many ids are new.

    Args:
        whole_codebook: Add `<M0>` up to the highest code given, in order, and then any other
            tokens. If false, add just what is given, in the order given.
        replace_pad_token: Make `<PAD>` the pad token even if there already is one.
    """
    tokens = list(motion_tokens)
    if isinstance(motion_tokens, str) or not all(each and isinstance(each, str) for each in tokens):
        raise ConfigError(f"motion_tokens is {motion_tokens!r:.60}. Give a list such as ['<M0>'].")
    codes = [int(found[1]) for found in map(_RAW_CODE.fullmatch, tokens) if found]
    if whole_codebook and codes:
        tokens = spell("raw", max(codes) + 1).codes + tokens
    count = _append_special_tokens(tokenizer, [RAW_PAD, RAW_BEGIN, RAW_END, *tokens])
    if replace_pad_token or tokenizer.pad_token is None:
        tokenizer.pad_token = RAW_PAD
    return count


def setup_model_and_tokenizer_raw(
    model_name: str,
    motion_tokens: Iterable[str],
    *,
    whole_codebook: bool = True,
    replace_pad_token: bool = False,
    trust_remote_code: bool = False,
    **model_options: Any,
) -> tuple[Any, Any]:
    """A model for full fine-tuning, and its tokenizer. `model_options` go to `from_pretrained`."""
    tokenizer = load_transformers(str(model_name), **_source(trust_remote_code, model_options))
    known = _vocab_size(tokenizer)
    ensure_tokenizer_has_motion_tokens(
        tokenizer, motion_tokens, whole_codebook=whole_codebook, replace_pad_token=replace_pad_token
    )
    model = _load_model(model_name, trust_remote_code, model_options)
    _fit_model(model, tokenizer, known=known, pad=True)
    return model, tokenizer


def setup_model_and_tokenizer(
    codebook_size: int,
    unique_pids: Iterable[str | int] | None = None,
    *,
    model_name: str = "Qwen/Qwen3-0.6B",
    lora_r: int = 16,
    lora_alpha: int = 16,
    lora_dropout: float = 0.0,
    lora_target_modules: str | Sequence[str] = "all-linear",
    gradient_checkpointing: bool = True,
    trust_remote_code: bool = False,
    **model_options: Any,
) -> tuple[Any, Any, set[int]]:
    """A model that trains LoRA and the motion tokens' rows, its tokenizer, and those tokens' ids.

    By default LoRA adapts every attention and MLP projection.
    """
    tokens = build_special_tokens(codebook_size, unique_pids)
    peft = import_extra("peft", extra="lora")
    tokenizer = load_transformers(str(model_name), **_source(trust_remote_code, model_options))
    known = _vocab_size(tokenizer)
    tokenizer.padding_side = "right"
    _append_special_tokens(tokenizer, tokens)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token

    model = _load_model(model_name, trust_remote_code, model_options)
    _fit_model(model, tokenizer, known=known, pad=False)  # stock PEFT loads it without padding
    if gradient_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None)  # its newer name
        (enable or model.gradient_checkpointing_enable)()
    targets = lora_target_modules
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora_r,
        lora_alpha=lora_alpha,
        lora_dropout=lora_dropout,
        target_modules=targets if isinstance(targets, str) else list(targets),
        bias="none",
        revision=model_options.get("revision"),
    )
    model = peft.get_peft_model(model, lora)
    ids = set(tokenizer.convert_tokens_to_ids(tokens))
    apply_gradient_mask(model, ids)
    return model, tokenizer, ids


def apply_gradient_mask(model: Any, new_token_ids: Iterable[int] | None) -> None:
    """Train only these rows of the embedding and head. It is `megatok.model.train_only_rows`."""
    from megatok.model import train_only_rows

    train_only_rows(model, new_token_ids)


def get_motion_token_info(tokenizer: Any, codebook_size: int) -> tuple[list[int], int, int]:
    """The ids of the codes in order, of the begin marker and of the end marker, in any spelling."""
    vocab = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else tokenizer.vocab
    lacks = []
    for name in ("default", "raw", "motiongpt"):
        names = spell(name, codebook_size)
        missing = [each for each in (names.begin, names.end, *names.codes) if each not in vocab]
        if name == "motiongpt":
            check_motiongpt_size(codebook_size, vocab.__contains__)
        if not missing:
            return [vocab[each] for each in names.codes], vocab[names.begin], vocab[names.end]
        lacks.append(missing)
    nearest = min(lacks, key=len)
    raise MismatchError(
        f"The tokenizer lacks {len(nearest)} motion tokens, the first being {nearest[0]}. Add "
        f"them first, or check the codebook size {codebook_size}."
    )


def _append_special_tokens(tokenizer: Any, tokens: list[str]) -> int:
    """Returns the number of new ids. transformers would replace its list of extra tokens."""
    before = len(tokenizer)
    if tokenizer.split_special_tokens:  # special ones would be cut up like any text
        tokenizer.add_tokens(tokens)
        return len(tokenizer) - before
    name = extra_tokens_name(tokenizer)
    listed = dict.fromkeys([*map(str, getattr(tokenizer, name) or ()), *tokens])
    tokenizer.add_special_tokens({name: list(listed)})
    return len(tokenizer) - before


def _vocab_size(tokenizer: Any) -> int:
    return int(max(tokenizer.get_vocab().values())) + 1


def _source(trust_remote_code: bool, model_options: dict[str, Any]) -> dict[str, Any]:
    """The options that say where the model comes from, which its tokenizer needs too."""
    shared = model_options.keys() & {"revision", "token", "cache_dir", "subfolder"}
    return {"trust_remote_code": trust_remote_code} | {name: model_options[name] for name in shared}


def _load_model(name: str, trust_remote_code: bool, options: dict[str, Any]) -> Any:
    auto = import_extra("transformers", extra="torch").AutoModelForCausalLM
    options = {"use_safetensors": True, **options}
    try:
        return auto.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    except (OSError, ValueError) as error:
        raise FileError(
            f"transformers cannot load a model from {name}: {first_line(error)} Check that it is a "
            "causal language model with safetensors weights, and if it needs trust_remote_code."
        ) from error


def _fit_model(model: Any, tokenizer: Any, *, known: int, pad: bool) -> None:
    from megatok.model import grow_embeddings

    rows = len(model.get_input_embeddings().weight)
    grow_embeddings(model, tokenizer, known=min(known, rows), pad=pad)
    model.config.pad_token_id = model.generation_config.pad_token_id = tokenizer.pad_token_id
