"""One reading of a conversation's record, in whichever of the usual shapes it comes.

Each step takes the fields that it understands out of the record, so what is left is known.
"""

from collections import Counter
from typing import Any, NamedTuple

from megatok.data.reading.batches import Record
from megatok.data.records.listed_media import Paths, paths_in_parts, take_paths, with_placeholders
from megatok.data.records.stored_values import as_list, first_of, parsed, present, take
from megatok.data.records.tools import restored_calls, take_tools
from megatok.data.records.turns import dialogue_or_text, messages_in, turns_of, turns_or_text
from megatok.errors import RecordError
from megatok.tokenizer.templates.calls import wrapped_tool
from megatok.tokenizer.templates.messages import Message, untrained

CHOSEN_ONLY = "preference pairs, of which the chosen answer is used"
UNDESIRABLE = "records with the label false, which are not trained"
SYSTEM_PROMPT_IGNORED = "records whose system turn replaces their system_prompt"

_TURNS_FIELDS = ("messages", "conversations", "conversation")
_QUESTION_FIELDS = ("prompt", "instruction", "question", "query", "problem")
_CONTEXT_FIELDS = ("input", "context")
_CHOSEN_FIELDS = ("chosen", "chosen_response")
_REJECTED_FIELDS = ("rejected", "rejected_response")
_ANSWER_FIELDS = (
    *("completion", "chosen", "output", "response", "answer"),
    *("chosen_response", "solution", "answers"),
)
_FALSE = ("false", "no", "0", "0.0")


class ConversationRecord(NamedTuple):
    """A record in OpenAI's shape, with its turns checked."""

    messages: list[Message]
    tools: list[Any] | None
    options: dict[str, Any]
    """Variables for the template."""
    media: Paths
    """Those that the record lists."""
    image_tokens: Any
    other_fields: dict[str, Any]
    """They mean nothing to us. A template may read them."""
    notes: Counter[str]

    def paths_of(self, kind: str) -> list[str | None]:
        """The path of each image or video, from the record's list or else from its turns' parts."""
        return self.media[kind] if kind in self.media else paths_in_parts(self.messages, kind)


def read_conversation(record: Record, *, rejected: bool = False) -> ConversationRecord:
    """Of a preference pair, the chosen side or else the `rejected` one."""
    fields = {key.lower(): value for key, value in record.items() if value is not None}
    notes = Counter[str]()
    turns_field = first_of(fields, _TURNS_FIELDS)
    if turns_field is None or fields[turns_field] == "":
        turns = []
        before, answer = _question_and_answer(fields, notes)
    else:
        turns = as_list(fields.pop(turns_field), turns_field)
        before, answer = _with_last_answer(messages_in(turns, notes), fields, notes)
    worse = take(fields, *_REJECTED_FIELDS)
    if rejected:
        before, answer = _rejected_side(before, worse, notes)
    elif worse:
        notes[CHOSEN_ONLY] = 1
    messages = _with_system([*before, *answer], fields, notes)
    if not messages:
        raise RecordError("The conversation has no turns. Give one or more.")
    if _is_undesirable(fields):
        notes[UNDESIRABLE] = 1
        messages = untrained(messages)

    tools = take_tools(fields)
    is_sharegpt = turns and isinstance(turns[0], dict) and turns[0].get("from")
    if tools and is_sharegpt:  # it lists functions bare, as `functions` does
        tools = list(map(wrapped_tool, tools))
    tools, messages = restored_calls(tools, messages, notes)

    media = take_paths(fields)
    if any(media.values()):
        messages = with_placeholders(messages, media, notes)
    if take(fields, "audios", "audio"):
        raise RecordError(
            "The record has audio, which its answers would be trained without. Leave it out. If "
            "its text stands alone, give the field another name with --rename."
        )
    options = parsed(fields.pop("chat_template_kwargs", None)) or {}
    if not isinstance(options, dict):
        raise RecordError(
            f"chat_template_kwargs is {options!r:.60}. Give an object, or its JSON text."
        )
    image_tokens = fields.pop("image_tokens", None)
    others = {key: record[key] for key in record if not _is_empty(fields.get(key.lower()))}
    return ConversationRecord(messages, tools, present(options), media, image_tokens, others, notes)


_Halves = tuple[list[Message], list[Message]]
"""What comes before the last answer, and that answer."""


def _question_and_answer(fields: dict[str, Any], notes: Counter[str]) -> _Halves:
    """Prompt and completion, Alpaca's fields, xLAM's, or a preference pair."""
    answer_field = first_of(fields, _ANSWER_FIELDS)
    if answer_field is None:
        raise RecordError(
            f"The record has no messages and no conversations, only {list(fields)!r:.80}. Give "
            "messages, conversations, prompt and completion, instruction and output, or chosen. "
            "--rename gives a field another name."
        )
    if first_of(fields, _QUESTION_FIELDS) == "problem" and fields.get("solution"):
        answer_field = "solution"  # its `answer` is only the result
    is_chosen, given = answer_field in _CHOSEN_FIELDS, fields.pop(answer_field)
    as_turns = dialogue_or_text if is_chosen else turns_or_text
    names = filter(None, (first_of(fields, _QUESTION_FIELDS), first_of(fields, _CONTEXT_FIELDS)))
    asking = {name: fields.pop(name) for name in list(names)}
    asked = list(map(as_turns, asking.values()))
    if is_chosen and str(asking.get("prompt")).endswith("\n\nAssistant:"):  # as in hh-rlhf
        given = _without_space(given)
        if "rejected" in fields:
            fields["rejected"] = _without_space(fields["rejected"])
    question = _question(asked, notes)
    if answer_field == "answers":
        given = {"role": "tool_call", "content": given}
    elif is_chosen or any(isinstance(each, list) for each in asked):
        given = as_turns(given)  # otherwise JSON text may well be what was asked for
    history, answer = _history(fields, notes), turns_of(given, "assistant", notes)
    if _is_whole(answer):
        if question and answer[: len(question)] == question:
            answer = answer[len(question) :]
        elif is_chosen:
            if any(turn not in answer for turn in question):
                fields |= asking  # so that they are counted as not read
            return [*history, *answer[:-1]], answer[-1:]
    elif not question:
        raise RecordError(
            f"The record has {answer_field}, but no question for it. Give a prompt or an "
            "instruction, or the whole conversation as a list of turns."
        )
    return [*history, *untrained(question)], answer


def _without_space(answer: Any) -> Any:
    return answer.removeprefix(" ") if isinstance(answer, str) else answer


def _question(asked: list[Any], notes: Counter[str]) -> list[Message]:
    if len(asked) == 2 and all(isinstance(each, str | int | float) for each in asked):
        return turns_of("\n".join(str(each) for each in asked if each != ""), "user", notes)
    return [turn for each in asked for turn in turns_of(each, "user", notes)]


def _history(fields: dict[str, Any], notes: Counter[str]) -> list[Message]:
    messages = []
    for pair in as_list(fields.pop("history", None), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise RecordError(f"history holds {pair!r:.60}. Give pairs of question and answer.")
        messages += turns_of(pair[0], "user", notes) + turns_of(pair[1], "assistant", notes)
    return messages


def _with_last_answer(
    messages: list[Message], fields: dict[str, Any], notes: Counter[str]
) -> _Halves:
    """The turns, and the answer that a preference pair keeps in a field of its own."""
    name = first_of(fields, (*_CHOSEN_FIELDS, "completion"))
    if name is None or not isinstance(fields[name], str | list | dict):
        return messages[:-1], messages[-1:]
    given = fields.pop(name)
    answer = turns_of(turns_or_text(given), "assistant", notes)
    if _is_whole(answer):
        return answer[:-1], answer[-1:]
    if not messages or messages[-1]["role"] != "assistant":
        return messages, answer
    start = len(messages) - len(answer)
    if messages[start:] == answer:
        return messages[:start], answer
    if name in _CHOSEN_FIELDS and given:
        raise RecordError(
            f"The conversation ends with an answer, and {name} holds another. Remove one of them."
        )
    fields[name] = given  # so that it is counted as not read
    return messages[:-1], messages[-1:]


def _rejected_side(before: list[Message], given: Any, notes: Counter[str]) -> _Halves:
    answer = [] if given is None else turns_of(dialogue_or_text(given), "assistant", notes)
    if not answer:
        raise RecordError(
            "The record has no rejected answer. Give chosen and rejected, or drop --preferences."
        )
    return ([], answer) if _is_whole(answer) else (before, answer)


def _is_whole(answer: list[Message]) -> bool:
    """Whether a field for an answer holds the turns before it too."""
    return bool(answer) and answer[0]["role"] != "assistant"


def _with_system(
    messages: list[Message], fields: dict[str, Any], notes: Counter[str]
) -> list[Message]:
    name = first_of(fields, ("system", "system_prompt"))
    if name is None or not fields[name]:
        return messages
    first = turns_of(fields.pop(name), "system", notes)
    if not messages or messages[0]["role"] != "system":
        return [*first, *messages]
    if messages[0].get("content") != first[0].get("content"):
        if name == "system":
            raise RecordError(
                "The record has both a system field and another system turn. Remove one of them."
            )
        notes[SYSTEM_PROMPT_IGNORED] = 1
    return messages


def _is_undesirable(fields: dict[str, Any]) -> bool:
    """Whether it is an unpaired preference that shows what not to say."""
    verdicts = [fields.pop(name) for name in ("label", "kto_tag") if name in fields]
    if isinstance(fields.get("chosen"), bool):
        verdicts.append(fields.pop("chosen"))
    return any(str(each).strip().lower() in _FALSE for each in verdicts)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)
