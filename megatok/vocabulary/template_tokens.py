"""The tokens that a chat template writes by itself, and that no corpus of plain text shows."""

import logging
from contextlib import suppress
from itertools import product
from typing import Any

import jinja2

from megatok.errors import MegatokError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.templates.renderers import FIXED_DATE

logger = logging.getLogger("megatok")

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_TOOL = {"name": "a", "description": "a", "parameters": _SCHEMA | {"required": ["a"]}}
_CALL = {"id": "aaaaaaaaa", "type": "function", "function": {"name": "a", "arguments": {"a": "a"}}}

_SYSTEM = {"role": "system", "content": "a"}
_USER = {"role": "user", "content": "a"}
_ANSWER = {"role": "assistant", "content": "a"}
_TOOL_USE: list[dict[str, Any]] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "a", "name": "a", "tool_call_id": _CALL["id"]},
]
_CONVERSATIONS = (
    [_USER],
    [_SYSTEM, _USER],
    [_USER, _ANSWER, _USER, _ANSWER | {"reasoning_content": "a"}],
    [_USER, *_TOOL_USE, _ANSWER],
)


def template_tokens(tokenizer: Tokenizer) -> set[int]:
    """The ids that any of the tokenizer's chat templates needs, whatever the turns say."""
    templates = [tokenizer.chat_template, *(tokenizer.context.named_templates or {}).values()]
    ids: set[int] = set()
    for template in filter(None, templates):
        try:
            ids |= _tokens_of(template, tokenizer)
        except jinja2.TemplateSyntaxError as error:
            logger.warning("A chat template is not valid Jinja, so its words may be cut: %s", error)
    return ids


def _tokens_of(template: str, tokenizer: Tokenizer) -> set[int]:
    """The ids of every text in `template`, and of what it makes of a few typical conversations.

    The first covers its rare branches. The second covers tokens that form where its texts meet.
    """
    source = jinja2.Environment().lexer.tokenize(template)
    texts = [token.value for token in source if token.type in ("data", "string")]
    ids = {each for text in (*texts, *_ROLES) for each in tokenizer.tokenize(text)}
    tool_lists = (None, [{"type": "function", "function": _TOOL}])
    for conversation, tools, prompt in product(_CONVERSATIONS, tool_lists, (False, True)):
        with suppress(MegatokError):  # few templates take them all
            options = {"tools": tools, "add_generation_prompt": prompt, **FIXED_DATE}
            rendered = tokenizer.apply_chat_template(conversation, template, **options)
            assert isinstance(rendered, list)
            ids.update(rendered)
    return ids
