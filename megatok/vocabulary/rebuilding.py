"""A tokenizer like another, from a changed `tokenizer.json`."""

from collections.abc import Callable

from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.chat.conversational import ConversationTokenizer
from megatok.tokenizer.formats import stock_files, tokenizer_json
from megatok.tokenizer.formats.tokenizer_json import Definition
from megatok.tokenizer.huggingface import HuggingFaceTokenizer
from megatok.tokenizer.motion.tokenizer import with_codebooks_of


def editable_form(tokenizer: Tokenizer) -> tuple[Definition, Definition]:
    """The definition and settings for `rebuilt`. ExportError if they would give other ids."""
    definition, settings = tokenizer_json.standard_form(tokenizer.huggingface_files())
    if isinstance(tokenizer, ConversationTokenizer):  # it keeps content as text over any base
        settings.pop(stock_files.KEPT_AS_TEXT, None)
    stock_files.check_parsing(settings)
    return definition, settings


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
