"""One reading of a conversation's record, in whichever of the usual shapes it comes."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from megatok.data.samples.base import Record
from megatok.errors import RecordError, TokenizationError
from megatok.tokenizer.templates.calls import calls_in, wrapped_tool
from megatok.tokenizer.templates.messages import MEDIA_PARTS, Message, with_train_flag

CHOSEN_ONLY = "preference pairs, of which the chosen answer is used"
UNDESIRABLE = "completions with the label false, which are not trained"
LABEL_IGNORED = "conversations with the label false, which are trained all the same"
SYSTEM_PROMPT_IGNORED = "records whose system turn replaces their system_prompt"
CONTENT_AS_JSON = "turns whose content is a JSON value, taken as its text"
NULL_ARGUMENTS = "tool calls with a null argument, which is kept"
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
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
_PLAIN_ROLES = ("user", "assistant", "system")
_LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


class Conversation(NamedTuple):
    """A record in OpenAI's shape. The tokenizer checks the turns themselves."""

    messages: list[Any]
    tools: list[Any] | None
    options: dict[str, Any]
    """Variables for the template."""
    media: dict[str, list[str | None]]
    """Under `image` and `video`, if the record lists them: a path for each, where it has one."""
    image_tokens: Any
    notes: Counter[str]


def read_conversation(record: Record) -> Conversation:
    fields = {key.lower(): value for key, value in record.items() if value is not None}
    notes = Counter[str]()
    turns_field = next((name for name in _TURNS_FIELDS if fields.get(name, "") != ""), None)
    if turns_field is None:
        turns = None
        messages = _from_question_and_answer(fields, notes)
    else:
        turns = _list_in(fields[turns_field], turns_field)
        messages = _with_last_answer(_messages(turns, notes), fields, notes)
    messages = _with_system(messages, fields, notes)

    tools = _tools(fields)
    if tools and not _is_openai(turns):  # the other shapes list functions bare, as `functions` does
        tools = list(map(wrapped_tool, tools))
    calls = [call for each in messages if type(each) is dict for call in each.get("tool_calls", ())]
    if tools or calls:
        tools, messages = _without_padding(tools, messages, calls, notes)

    media = _listed_media(fields)
    if any(media.values()):
        messages = _with_placeholders(messages, media, notes)
    if fields.get("audios") or fields.get("audio"):
        notes[AUDIO_IGNORED] = 1
    options = _parsed(fields.get("chat_template_kwargs")) or {}
    if not isinstance(options, dict):
        raise RecordError(
            f"chat_template_kwargs is {options!r:.60}. Give an object, or its JSON text."
        )
    return Conversation(
        messages, tools, _present(options), media, fields.get("image_tokens"), notes
    )


def paths_of(conversation: Conversation, kind: str) -> list[str | None]:
    """The path of each image or video, from the record's list or else from its turns' parts."""
    if kind in conversation.media:
        return conversation.media[kind]
    return [_path(part) for part in _parts(conversation.messages, kind)]


# The shapes.


def _from_question_and_answer(fields: dict[str, Any], notes: Counter[str]) -> list[Any]:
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

    asked = [_turns_or_text(fields[name]) for name in (question_field, context_field) if name]
    question, given = _question(asked, notes), fields[answer_field]
    if answer_field == "chosen" or any(isinstance(each, list) for each in asked):
        given = _turns_or_text(given)  # otherwise JSON text may well be what was asked for
    answer = _turns_of(given, "assistant", notes)
    if answer and _role(answer[0]) != "assistant":  # it holds the whole conversation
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
    return [*_history(fields), *_untrained(question), *answer]


def _question(asked: list[Any], notes: Counter[str]) -> list[Any]:
    if len(asked) == 2 and all(isinstance(each, str | int | float) for each in asked):
        return [{"role": "user", "content": "\n".join(str(each) for each in asked if each != "")}]
    return [turn for each in asked for turn in _turns_of(each, "user", notes)]


def _history(fields: dict[str, Any]) -> list[Message]:
    messages = []
    for pair in _list_in(fields.get("history", []), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise RecordError(f"history holds {pair!r:.60}. Give pairs of question and answer.")
        messages += [
            {"role": "user", "content": pair[0]},
            {"role": "assistant", "content": pair[1]},
        ]
    return messages


def _with_last_answer(
    messages: list[Any], fields: dict[str, Any], notes: Counter[str]
) -> list[Any]:
    """The turns, and the answer that a preference pair keeps in a field of its own."""
    if fields.get("label") is False:
        notes[LABEL_IGNORED] = 1
    name = _first_of(fields, ("chosen", "completion"))
    if name is None or not isinstance(fields[name], str | list | dict):
        return messages
    answer = _turns_of(_turns_or_text(fields[name]), "assistant", notes)
    if name == "chosen":
        notes[CHOSEN_ONLY] = 1
    if answer and _role(answer[0]) != "assistant":  # it holds the whole conversation
        return answer
    if not messages or _role(messages[-1]) != "assistant":
        return [*messages, *answer]
    if name == "chosen" and messages[len(messages) - len(answer) :] != answer:
        raise RecordError(
            "The conversation ends with an answer, and chosen holds another. Remove one of them."
        )
    return messages


def _with_system(messages: list[Any], fields: dict[str, Any], notes: Counter[str]) -> list[Any]:
    system = fields.get("system") or fields.get("system_prompt")
    if not system:
        return messages
    if not messages or _role(messages[0]) != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0].get("content") != system:
        if fields.get("system"):
            raise RecordError(
                "The record has both a system field and another system turn. Remove one of them."
            )
        notes[SYSTEM_PROMPT_IGNORED] = 1
    return messages


# Turns.


def _turns_or_text(value: Any) -> Any:
    """The turns that `value` spells, if it is their JSON text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        parsed = _parsed(value)
        turns = parsed if isinstance(parsed, list) else [parsed]
        if turns and all(_at(turn, "role") or _at(turn, "from") for turn in turns):
            return turns
    return value


def _turns_of(value: Any, role: str, notes: Counter[str]) -> list[Any]:
    """A field that holds a list of turns, one turn, or just what `role` says."""
    if isinstance(value, dict) and ("role" in value or "from" in value):
        is_one_turn = isinstance(value.get("role") or value.get("from"), str)
        return _messages([value] if is_one_turn else _list_in(value, "A list of turns"), notes)
    if isinstance(value, list) and not any(_at(v, "type") and not _at(v, "role") for v in value):
        return _messages(value, notes)
    return _messages([{"role": role, "content": value}], notes)


def _messages(turns: list[Any], notes: Counter[str]) -> list[Any]:
    """Turns in OpenAI's shape. What is in no known shape is left for the tokenizer to refuse."""
    messages: list[Any] = []
    for turn in turns:
        if type(turn) is dict and len(turn) == 2 and turn.get("role") in _PLAIN_ROLES:  # noqa: SIM102
            if type(turn.get("content")) is str:  # by far the commonest
                messages.append(turn)
                continue
        turn = _parsed(turn)
        if not isinstance(turn, Mapping):
            messages.append(turn)
        elif "human" in turn and "assistant" in turn:
            messages.append({"role": "user", "content": turn["human"]})
            messages.append({"role": "assistant", "content": turn["assistant"]})
        else:
            try:
                _append(messages, _present(turn), notes)
            except TokenizationError as error:
                raise RecordError(f"Turn {len(messages) + 1}: {error}") from error
    return messages


def _append(messages: list[Any], message: Message, notes: Counter[str]) -> None:
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        message["role"] = "tool" if speaker.lower() == "observation" else speaker
    message = with_train_flag(message)
    role = _role(message)
    if role in _CALL_ROLES:
        _append_calls(messages, message)
        return
    if role is not None:
        message["role"] = role = _ROLES.get(role, role)
    content = message.get("content")
    if isinstance(content, dict) and isinstance(content.get("type"), list):
        message["content"] = _list_in(content, "content")
    elif role in _PLAIN_ROLES and isinstance(content, int | float | dict):
        # A table's JSON column cannot tell the text "42" from the number.
        message["content"] = json.dumps(content, ensure_ascii=False, default=_not_json)
        notes[CONTENT_AS_JSON] += 1
    if "tool_calls" in message:
        message["tool_calls"] = _list_in(message["tool_calls"], "tool_calls")
    messages.append(message)


def _append_calls(messages: list[Any], turn: Message) -> None:
    """A turn that is only calls belongs to what the assistant has just said, if anything."""
    value = turn.pop("content", None)
    if isinstance(value, str) and (thought := _LEADING_THOUGHT.match(value)):
        turn["content"], value = thought[0], value[thought.end() :]
    turn |= {"role": "assistant", "tool_calls": calls_in(value)}
    before = messages[-1] if messages and _role(messages[-1]) == "assistant" else None
    if before and "content" not in turn and before.get("train", True) == turn.get("train", True):
        calls = [*before.get("tool_calls", ()), *turn["tool_calls"]]
        messages[-1] = {**turn, **before, "tool_calls": calls}
    else:
        messages.append(turn)


def _role(message: Any) -> str | None:
    role = message.get("role") if isinstance(message, dict) else None
    return role.lower() if isinstance(role, str) else None


def _untrained(messages: list[Any]) -> list[Any]:
    return [each | {"train": False} if _role(each) == "assistant" else each for each in messages]


def _is_openai(turns: list[Any] | None) -> bool:
    return not (turns and isinstance(turns[0], dict) and turns[0].get("from"))


# Tools.


def _tools(fields: dict[str, Any]) -> list[Any] | None:
    if "tools" in fields:
        tools = _list_in(fields["tools"], "tools")
    else:  # OpenAI's older form
        tools = list(map(wrapped_tool, _list_in(fields.get("functions", []), "functions")))
    return [_with_parsed_schema(_parsed(tool)) for tool in tools] or None


def _with_parsed_schema(tool: Any) -> Any:
    """Tables often hold the part of a definition that varies as JSON text."""
    if not isinstance(tool, dict):
        return tool
    if "function" in tool:
        return tool | {"function": _with_parsed_schema(_parsed(tool["function"]))}
    return tool | {"parameters": _parsed(tool["parameters"])} if "parameters" in tool else tool


def _without_padding(
    tools: list[Any] | None, messages: list[Any], calls: list[Any], notes: Counter[str]
) -> tuple[list[Any] | None, list[Any]]:
    """JSON Lines exported from a table has a null for every field of any other row's calls.

    A null may also be meant. We drop them only where one cannot be: as the schema of a parameter,
    or as an argument that the tool does not have.
    """
    declared = {}
    for tool in tools or ():
        function = _at(tool, "function") or tool
        if isinstance(properties := _at(function, "parameters", "properties"), dict):
            declared[str(function.get("name"))] = properties
    is_padded = any(None in properties.values() for properties in declared.values())
    count = 0
    for call in calls:
        function = _at(call, "function") or call
        arguments = _at(function, "arguments")
        if isinstance(arguments, dict) and None in arguments.values():
            count += 1
            nulls = {key for key, value in arguments.items() if value is None}
            if not nulls.issubset(declared.get(str(function.get("name")), nulls)):
                is_padded = True
    if is_padded:
        try:
            return _without_nulls(tools), [_with_bare_calls(message) for message in messages]
        except RecursionError:
            raise RecordError("The conversation is nested too deeply. Flatten it.") from None
    if count:
        notes[NULL_ARGUMENTS] = count
    return tools, messages


def _with_bare_calls(message: Any) -> Any:
    calls = _at(message, "tool_calls")
    return message | {"tool_calls": _without_nulls(calls)} if calls else message


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


# Images and videos.


def _listed_media(fields: dict[str, Any]) -> dict[str, list[str | None]]:
    media = {}
    for kind in ("image", "video"):
        listed = next(
            (fields[key] for key in (f"{kind}s", kind) if fields.get(key, "") != ""), None
        )
        if isinstance(listed, str) and listed.startswith("["):
            listed = _parsed(listed)
        if listed is not None:
            media[kind] = list(map(_path, listed if isinstance(listed, list) else [listed]))
    return media


def _path(value: Any) -> str | None:
    """Where a picture is, from a string, a typed part or a cell of `datasets`' Image column."""
    if isinstance(value, dict):
        keys = ("path", "url", "image", "image_url", "video", "video_url")
        return next(filter(None, (_path(value.get(key)) for key in keys)), None)
    return value if isinstance(value, str) and not value.startswith("data:") else None


def _parts(messages: list[Any], kind: str) -> list[Any]:
    contents = (each.get("content") for each in messages if isinstance(each, dict))
    return [
        part
        for content in contents
        if isinstance(content, list)
        for part in content
        if isinstance(part, dict) and part.get("type") in MEDIA_PARTS[kind]
    ]


def _with_placeholders(
    messages: list[Any], media: dict[str, list[str | None]], notes: Counter[str]
) -> list[Any]:
    """If no turn says where the images go, they open the first question, as in TRL."""
    texts = [each.get("content") for each in messages if isinstance(each, dict)]
    missing = [
        {"type": kind}
        for kind, paths in media.items()
        if not _parts(messages, kind)
        and not any(isinstance(text, str) and f"<{kind}>" in text for text in texts)
        for _ in paths
    ]
    first = next((index for index, each in enumerate(messages) if _role(each) == "user"), None)
    if not missing or first is None:
        return messages
    notes[IMAGES_PUT_FIRST] = 1
    content = messages[first].get("content")
    if isinstance(content, list):
        content = [*missing, *content]
    elif isinstance(content, str):
        content = "".join(f"<{part['type']}>" for part in missing) + content
    return [*messages[:first], messages[first] | {"content": content}, *messages[first + 1 :]]


# How tables store values.


def _list_in(value: Any, name: str) -> list[Any]:
    """A list, which a table may hold as JSON text or, like `datasets`' Sequence, by columns."""
    found = _parsed(value)
    if found is None or found == "":
        return []
    if isinstance(found, dict) and found and (rows := _rows(found)) is not None:
        return rows
    if not isinstance(found, list):
        raise RecordError(f"{name} is {value!r:.60}. Give a list, or its JSON text.")
    return found


def _rows(columns: dict[str, Any]) -> list[Any] | None:
    lists = [each for each in columns.values() if isinstance(each, list)]
    if len(lists) < len(columns) or len(set(map(len, lists))) != 1:
        return None
    return [_present(dict(zip(columns, row, strict=True))) for row in zip(*lists, strict=True)]


def _parsed(value: Any) -> Any:
    """What `value` spells if it is JSON text, and otherwise `value`."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _first_of(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of `names` with a value. A CSV file has "" for the fields of other rows."""
    present = [name for name in names if name in fields]
    return next((name for name in present if fields[name] != ""), present[0] if present else None)


def _present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without the nulls that a table adds for the fields of other rows."""
    return {key: value for key, value in fields.items() if value is not None}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in _present(value).items()}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _not_json(value: object) -> None:
    raise RecordError(f"A turn's content holds a {type(value).__name__}. Give text.")
