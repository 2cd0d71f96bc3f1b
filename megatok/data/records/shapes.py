"""One reading of a conversation's record, in whichever of the usual shapes it comes."""

from collections import Counter
from typing import Any, NamedTuple

from megatok.data.reading.batches import Record
from megatok.data.records.stored_values import as_list, parsed, present
from megatok.data.records.turns import (
    messages_in,
    tools_in,
    turns_of,
    turns_or_text,
    without_padding,
)
from megatok.errors import RecordError
from megatok.tokenizer.templates.calls import wrapped_tool
from megatok.tokenizer.templates.messages import Message, Parts

CHOSEN_ONLY = "preference pairs, of which the chosen answer is used"
UNDESIRABLE = "completions with the label false, which are not trained"
LABEL_IGNORED = "conversations with the label false, which are trained all the same"
SYSTEM_PROMPT_IGNORED = "records whose system turn replaces their system_prompt"
IMAGES_PUT_FIRST = "records without placeholders, whose images or videos go before the question"
AUDIO_IGNORED = "records whose audio is ignored"

_TURNS_FIELDS = ("messages", "conversations", "conversation")
_QUESTION_FIELDS = ("prompt", "instruction", "question", "query")
_CONTEXT_FIELDS = ("input", "context")
_ANSWER_FIELDS = ("completion", "chosen", "output", "response", "answer")
_COMMON_FIELDS = (
    *("system", "system_prompt", "tools", "functions", "chat_template_kwargs", "history"),
    *("images", "image", "videos", "video", "image_tokens", "rejected", "label"),
)


class ConversationRecord(NamedTuple):
    """A record in OpenAI's shape, with its turns checked."""

    messages: list[Message]
    tools: list[Any] | None
    options: dict[str, Any]
    """Variables for the template."""
    media: dict[str, list[str | None]]
    """Under `image` and `video`, if the record lists them: a path for each, where it has one."""
    image_tokens: Any
    notes: Counter[str]


def read_conversation(record: Record) -> ConversationRecord:
    fields = {key.lower(): value for key, value in record.items() if value is not None}
    notes = Counter[str]()
    turns_field = next((name for name in _TURNS_FIELDS if fields.get(name, "") != ""), None)
    if turns_field is None:
        turns = None
        messages = _from_question_and_answer(fields, notes)
    else:
        turns = as_list(fields[turns_field], turns_field)
        messages = _with_last_answer(messages_in(turns, notes), fields, notes)
    messages = _with_system(messages, fields, notes)
    if not messages:
        raise RecordError("The conversation has no turns. Give one or more.")

    tools = tools_in(fields)
    if tools and not _is_openai(turns):  # the other shapes list functions bare, as `functions` does
        tools = list(map(wrapped_tool, tools))
    calls = [call for each in messages for call in each.get("tool_calls", ())]
    if tools or calls:
        tools, messages = without_padding(tools, messages, calls, notes)

    media = _listed_media(fields)
    if any(media.values()):
        messages = _with_placeholders(messages, media, notes)
    if fields.get("audios") or fields.get("audio"):
        notes[AUDIO_IGNORED] = 1
    options = parsed(fields.get("chat_template_kwargs")) or {}
    if not isinstance(options, dict):
        raise RecordError(
            f"chat_template_kwargs is {options!r:.60}. Give an object, or its JSON text."
        )
    return ConversationRecord(
        messages, tools, present(options), media, fields.get("image_tokens"), notes
    )


def paths_of(conversation: ConversationRecord, kind: str) -> list[str | None]:
    """The path of each image or video, from the record's list or else from its turns' parts."""
    if kind in conversation.media:
        return conversation.media[kind]
    return [_path(part) for part in _parts(conversation.messages, kind)]


# The shapes.


def _from_question_and_answer(fields: dict[str, Any], notes: Counter[str]) -> list[Message]:
    """Prompt and completion, Alpaca's fields, or a preference pair."""
    answer_field = _first_of(fields, _ANSWER_FIELDS)
    question_field = _first_of(fields, _QUESTION_FIELDS)
    context_field = _first_of(fields, _CONTEXT_FIELDS)
    if answer_field is None:
        raise RecordError(
            f"The record has no messages and no conversations, only {list(fields)!r:.80}. Give "
            "messages, conversations, prompt and completion, instruction and output, or chosen. "
            "--rename gives a field another name."
        )
    read = (answer_field, question_field, context_field, *_COMMON_FIELDS)
    notes.update(
        f"records whose field {key!r:.40} is not read" for key in fields if key not in read
    )

    asked = [turns_or_text(fields[name]) for name in (question_field, context_field) if name]
    question, given = _question(asked, notes), fields[answer_field]
    if answer_field == "chosen" or any(isinstance(each, list) for each in asked):
        given = turns_or_text(given)  # otherwise JSON text may well be what was asked for
    answer = turns_of(given, "assistant", notes)
    if answer and answer[0]["role"] != "assistant":  # it holds the whole conversation
        if question and answer[: len(question)] == question:
            answer = answer[len(question) :]
        elif answer_field == "chosen":
            question = []
    elif not question:
        raise RecordError(
            f"The record has {answer_field}, but no question for it. Give a prompt or an "
            "instruction, or the whole conversation as a list of turns."
        )
    if answer_field == "chosen":
        notes[CHOSEN_ONLY] = 1
    if fields.get("label") is False:  # an unpaired preference: this is what not to say
        notes[UNDESIRABLE] = 1
        answer = _untrained(answer)
    return [*_history(fields, notes), *_untrained(question), *answer]


def _question(asked: list[Any], notes: Counter[str]) -> list[Message]:
    if len(asked) == 2 and all(isinstance(each, str | int | float) for each in asked):
        return turns_of("\n".join(str(each) for each in asked if each != ""), "user", notes)
    return [turn for each in asked for turn in turns_of(each, "user", notes)]


def _history(fields: dict[str, Any], notes: Counter[str]) -> list[Message]:
    messages = []
    for pair in as_list(fields.get("history", []), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise RecordError(f"history holds {pair!r:.60}. Give pairs of question and answer.")
        messages += turns_of(pair[0], "user", notes) + turns_of(pair[1], "assistant", notes)
    return messages


def _with_last_answer(
    messages: list[Message], fields: dict[str, Any], notes: Counter[str]
) -> list[Message]:
    """The turns, and the answer that a preference pair keeps in a field of its own."""
    if fields.get("label") is False:
        notes[LABEL_IGNORED] = 1
    name = _first_of(fields, ("chosen", "completion"))
    if name is None or not isinstance(fields[name], str | list | dict):
        return messages
    answer = turns_of(turns_or_text(fields[name]), "assistant", notes)
    if name == "chosen":
        notes[CHOSEN_ONLY] = 1
    if answer and answer[0]["role"] != "assistant":  # it holds the whole conversation
        return answer
    if not messages or messages[-1]["role"] != "assistant":
        return [*messages, *answer]
    if name == "chosen" and messages[len(messages) - len(answer) :] != answer:
        raise RecordError(
            "The conversation ends with an answer, and chosen holds another. Remove one of them."
        )
    return messages


def _with_system(
    messages: list[Message], fields: dict[str, Any], notes: Counter[str]
) -> list[Message]:
    system = fields.get("system") or fields.get("system_prompt")
    if not system:
        return messages
    first = turns_of(system, "system", notes)
    if not messages or messages[0]["role"] != "system":
        return [*first, *messages]
    if messages[0].get("content") != first[0].get("content"):
        if fields.get("system"):
            raise RecordError(
                "The record has both a system field and another system turn. Remove one of them."
            )
        notes[SYSTEM_PROMPT_IGNORED] = 1
    return messages


def _untrained(messages: list[Message]) -> list[Message]:
    return [each | {"train": False} if each["role"] == "assistant" else each for each in messages]


def _is_openai(turns: list[Any] | None) -> bool:
    return not (turns and isinstance(turns[0], dict) and turns[0].get("from"))


def _first_of(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of `names` with a value. A CSV file has "" for the fields of other rows."""
    present = [name for name in names if name in fields]
    return next((name for name in present if fields[name] != ""), present[0] if present else None)


# Images and videos.


def _listed_media(fields: dict[str, Any]) -> dict[str, list[str | None]]:
    media = {}
    for kind in ("image", "video"):
        listed = next(
            (fields[key] for key in (f"{kind}s", kind) if fields.get(key, "") != ""), None
        )
        if isinstance(listed, str) and listed.startswith("["):
            listed = parsed(listed)
        if listed is not None:
            media[kind] = list(map(_path, listed if isinstance(listed, list) else [listed]))
    return media


def _path(value: Any) -> str | None:
    """Where a picture is, from a string, a typed part or a cell of `datasets`' Image column."""
    if isinstance(value, dict):
        keys = ("path", "url", "image", "image_url", "video", "video_url")
        return next(filter(None, (_path(value.get(key)) for key in keys)), None)
    return value if isinstance(value, str) and not value.startswith("data:") else None


def _parts(messages: list[Message], kind: str) -> list[Any]:
    contents = (each["content"] for each in messages if isinstance(each.get("content"), Parts))
    pairs = (pair for parts in contents for pair in zip(parts.kinds, parts.given, strict=True))
    return [part for its_kind, part in pairs if its_kind == kind]


def _with_placeholders(
    messages: list[Message], media: dict[str, list[str | None]], notes: Counter[str]
) -> list[Message]:
    """If no turn says where the images go, they open the first question, as in TRL."""
    contents = [each.get("content") for each in messages]
    missing = [
        kind
        for kind, paths in media.items()
        if not _parts(messages, kind)
        and not any(isinstance(text, str) and f"<{kind}>" in text for text in contents)
        for _ in paths
    ]
    first = next((index for index, each in enumerate(messages) if each["role"] == "user"), None)
    if not missing or first is None:
        return messages
    notes[IMAGES_PUT_FIRST] = 1
    content = messages[first].get("content")
    if isinstance(content, Parts):
        texts, given = [""] * len(missing), [{"type": kind} for kind in missing]
        content = Parts(texts + content.texts, missing + content.kinds, [*given, *content.given])
    elif isinstance(content, str):
        content = "".join(f"<{kind}>" for kind in missing) + content
    return [*messages[:first], messages[first] | {"content": content}, *messages[first + 1 :]]
