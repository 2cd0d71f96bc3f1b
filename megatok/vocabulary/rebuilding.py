"""A tokenizer like another, from a changed `tokenizer.json`."""

from collections.abc import Callable

from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.tokenizer_json import Definition
from megatok.tokenizer.huggingface import HuggingFaceTokenizer
from megatok.tokenizer.motion.tokenizer import with_codebooks_of


def rebuilt(
    base: Tokenizer,
    definition: Definition,
    settings: Definition,
    new_id: Callable[[int], int] = int,
) -> Tokenizer:
    """It has the roles, chat templates and codebooks of `base`. By default their ids stay."""
    roles = {role: new_id(old) for role, old in base.roles.named().items()}
    tokenizer = HuggingFaceTokenizer(
        definition=tokenizer_json.encode(definition),
        roles={**roles, "additional": [new_id(old) for old in base.roles.additional]},
        parse_special=not settings["split_special_tokens"],
        config=settings,
    )
    tokenizer.note(
        chat_template=base.chat_template,
        megatron_compat=base.context.megatron_compat,
        named_templates=base.context.named_templates,
    )
    return with_codebooks_of(base, tokenizer)
