"""The fields of a conversation's record that are variables of its chat template."""

from typing import Any

from megatok.data.records.shapes import ConversationRecord
from megatok.data.records.stored_values import parsed
from megatok.tokenizer.templates.messages import TURN_FIELDS
from megatok.tokenizer.templates.renderers import FIXED_DATE, Renderer

UNREAD_FIELD = "records whose field {!r:.40} is not read"
UNREAD_OPTION = "records with {!r:.40} in chat_template_kwargs, which the template does not read"


def fields_for(renderer: Renderer, conversation: ConversationRecord) -> dict[str, Any]:
    """Those of a record's other fields that the template reads. The rest are counted."""
    read, notes = renderer.variables, conversation.notes
    passed = {}
    for name, value in conversation.other_fields.items():
        is_input = name in read and name not in renderer.scratch
        # A record's reasoning would be written into every turn, but `thinking` may be a switch.
        is_turns = name in TURN_FIELDS and not isinstance(_as_option(value), bool)
        if is_input and not is_turns and name not in conversation.options:
            passed[name] = _as_option(value)
        else:
            notes[UNREAD_FIELD.format(name)] = 1
    for name in sorted(conversation.options.keys() - read - {"tools", *FIXED_DATE}):
        notes[UNREAD_OPTION.format(name)] = 1
    return passed


def _as_option(value: Any) -> Any:
    """A table may hold a list as JSON text, and a CSV file holds a switch as a word."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    return parsed(value) if value.startswith(("[", "{")) else value
