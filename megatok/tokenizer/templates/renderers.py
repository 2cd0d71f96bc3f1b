"""Rendering a conversation as transformers does, while noting which turn wrote which text."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from megatok.errors import ConfigError, TokenizationError, first_line
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.templates.messages import Message, other_fields

# Some templates print the date, and the same input must give the same files on any day.
FIXED_DATE = {"today": "2025-01-01"}
RESERVED_OPTIONS = ("messages", "add_generation_prompt")


class Rendering(NamedTuple):
    """The text, and what is known of its assistant turns."""

    text: str
    blocks: dict[int, Span]
    """By a turn's index: all that the template wrote while its loop was there, header included."""
    tagged: list[Span]
    """What it wrote between `{% generation %}` tags."""
    unread: frozenset[str] = frozenset()
    """The fields of turns that mean nothing to us and that the template never looked at."""
    inner_results: Mapping[int, Span] = {}
    """By a turn's index: the tool results that stand inside its block."""


class Renderer(ABC):
    source: str
    """The template's text, if it is known."""
    variables: frozenset[str] = frozenset()
    """The names that the template is known to read, beside those that every template is given."""
    scratch: frozenset[str] = frozenset()
    """Those of them that it seems to set for itself. Jinja cannot tell, if that is in a branch."""

    @abstractmethod
    def render(
        self, messages: Sequence[Message], options: Mapping[str, Any], *, prompt: bool = False
    ) -> Rendering:
        """`prompt` asks for the generation prompt."""


class JinjaRenderer(Renderer):
    """A Hugging Face chat template. `variables` are the names of special tokens."""

    def __init__(self, source: str, variables: Iterable[tuple[str, str]]) -> None:
        self.source = source
        self._variables: dict[str, Any] = {"tools": None, **dict(variables)}
        environment = _environment()
        try:
            tree = _MarkLoops().visit(environment.parse(source))
            tree.set_environment(environment)
            read = meta.find_undeclared_variables(tree)
            self.scratch = _scratch_names(tree)
            self._template = environment.from_string(tree)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            line = f" (line {error.lineno})" if hasattr(error, "lineno") else ""
            raise ConfigError(
                f"The chat template is not valid Jinja{line}: {first_line(error)} Mend it, or "
                "give another with --chat-template."
            ) from error
        self.variables = frozenset(read.difference(self._variables, RESERVED_OPTIONS))
        self._variables["documents"] = None
        self._template.globals = dict(self._template.globals)  # a ChainMap is slow to copy
        # Some templates for vision models read content only as a list of parts, and some for tools
        # loop over them without asking whether there are any.
        for wants_parts, no_tools in product((False, True), (None, ())):
            self._wants_parts, self._variables["tools"] = wants_parts, no_tools
            if self._shows_content():
                return
        self._wants_parts, self._variables["tools"] = False, None

    def _shows_content(self) -> bool:
        try:
            return "Kwaz" in self.render([{"role": "user", "content": "Kwaz"}], {}).text
        except TokenizationError:
            return False

    def with_wanted_content(self, messages: Sequence[Message]) -> Sequence[Message]:
        if not self._wants_parts:
            return messages
        return [
            each | {"content": [{"type": "text", "text": each["content"]}]}
            if isinstance(each.get("content"), str)
            else each
            for each in messages
        ]

    def render(
        self, messages: Sequence[Message], options: Mapping[str, Any], *, prompt: bool = False
    ) -> Rendering:
        turns: list[_Turn] = []
        watched: list[_WatchedTurn] = []
        for index, message in enumerate(self.with_wanted_content(messages)):
            if len(message) > 2 and other_fields(message):
                watched.append(_WatchedTurn(message))
                turn: _Turn = watched[-1]
            else:
                turn = _Turn(message)
            turn._index = index
            turns.append(turn)
        given = {**self._variables, **options, "messages": turns, "add_generation_prompt": prompt}
        try:
            chunks = list(self._template.root_render_func(self._template.new_context(given)))
        except Exception as error:  # a template can fail in any way that Python can
            raise _refusal(error) from error
        text, blocks, tagged = _follow(chunks)
        if min(blocks, default=0) < 0:  # copies of the turns: only their order tells which is which
            answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
            is_one_each = len(answers) == len(blocks)
            blocks = dict(zip(answers, blocks.values(), strict=True)) if is_one_each else {}
        unread = frozenset(field for turn in watched for field in turn._unread)
        return Rendering(text, blocks, tagged, unread)


def _scratch_names(tree: nodes.Template) -> frozenset[str]:
    """Those that it assigns to, and never asks whether they were given."""
    asked = [
        each.node
        for each in tree.find_all((nodes.Test, nodes.Filter))
        if isinstance(each, nodes.Test | nodes.Filter)
        and each.name in ("defined", "undefined", "default")
    ]
    assigned = {each.name for each in tree.find_all(nodes.Name) if each.ctx == "store"}
    return frozenset(assigned - {each.name for each in asked if isinstance(each, nodes.Name)})


jinja_renderer = lru_cache(maxsize=16)(JinjaRenderer)


class MethodRenderer(Renderer):
    """A tokenizer's own `apply_chat_template`, which decides the text.

    Such a method mostly prepares the tools and then runs `template`. If the two agree from the
    first answer on, the template shows where the turns are.
    """

    def __init__(self, method: Callable[..., str], template: JinjaRenderer | None) -> None:
        self._method, self._template = method, template
        self.source = template.source if template else ""
        if template:
            self.variables, self.scratch = template.variables, template.scratch

    def render(
        self, messages: Sequence[Message], options: Mapping[str, Any], *, prompt: bool = False
    ) -> Rendering:
        turns = self._template.with_wanted_content(messages) if self._template else messages
        try:
            text = self._method(deepcopy(list(turns)), add_generation_prompt=prompt, **options)
        except Exception as error:
            raise _refusal(error) from error
        if self._template:
            with suppress(TokenizationError):
                return _moved_into(text, self._template.render(messages, options, prompt=prompt))
        return Rendering(text, {}, [])


def _moved_into(text: str, rendering: Rendering) -> Rendering:
    first = min((start for start, _ in [*rendering.blocks.values(), *rendering.tagged]), default=0)
    if not text.endswith(rendering.text[first:]):
        return Rendering(text, {}, [])
    shift = len(text) - len(rendering.text)
    blocks = {turn: (start + shift, end + shift) for turn, (start, end) in rendering.blocks.items()}
    tagged = [(start + shift, end + shift) for start, end in rendering.tagged]
    return Rendering(text, blocks, tagged, rendering.unread)


def _refusal(error: Exception) -> TokenizationError:
    return TokenizationError(
        f"The chat template fails on this conversation: {first_line(error)} Change the "
        "conversation, or use another template."
    )


# The template is made to write marks where its loops begin, turn and end. Being empty strings,
# they change no text, and in a macro or a captured block they vanish.


class _Turn(dict[str, Any]):
    __slots__ = ("_index",)  # the sandbox hides names with an underscore
    _index: int


class _WatchedTurn(_Turn):
    """A turn that notes which of its unknown fields the template looks at."""

    __slots__ = ("_unread",)

    def __init__(self, message: Message) -> None:
        super().__init__(message)
        self._unread = other_fields(message)

    def __getitem__(self, key: str) -> Any:
        self._unread.discard(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 - this is get

    def __iter__(self) -> Iterator[str]:  # this also makes dict(turn) ask for each field
        return super().__iter__()

    def items(self) -> Any:
        self._unread.clear()
        return super().items()


class _Mark(str):
    turn: int | None = None

    def __str__(self) -> "_Mark":  # Jinja calls str() on all that it writes
        return self


_MARKS = {name: _Mark() for name in ("_loop", "_end_loop", "_generation", "_end_generation")}
_LOOP, _END_LOOP, _GENERATION, _END_GENERATION = _MARKS.values()
_UNTRAINED_TURN = _Mark()


def _turn_mark(item: object) -> str:
    if not isinstance(item, dict) or "role" not in item:
        return ""
    if item["role"] != "assistant":
        return _UNTRAINED_TURN
    mark = _Mark()
    mark.turn = item._index if isinstance(item, _Turn) else -id(item)
    return mark


def _write(name: str) -> nodes.Output:
    return nodes.Output([nodes.Name(name, "load")], lineno=1)


class _MarkLoops(NodeTransformer):
    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        self.generic_visit(loop)
        if not isinstance(loop.target, nodes.Name):
            return [loop]
        item = nodes.Name(loop.target.name, "load")
        mark = nodes.Filter(item, "_turn_mark", [], [], None, None)
        loop.body.insert(0, nodes.Output([mark], lineno=loop.lineno))
        return [_write("_loop"), loop, _write("_end_loop")]


class _GenerationTags(Extension):
    tags = {"generation"}  # noqa: RUF012 - as the base class declares it

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([_write("_generation"), *body, _write("_end_generation")], lineno=line)


def _follow(chunks: list[str]) -> tuple[str, dict[int, Span], list[Span]]:
    blocks: dict[int, Span] = {}
    tagged: list[Span] = []
    outer: list[int | None] = []
    turn: int | None = None
    position = start = tag_start = 0
    for chunk in chunks:
        if type(chunk) is not _Mark:
            position += len(chunk)
        elif chunk is _LOOP:
            outer.append(turn)
        elif chunk is _GENERATION:
            tag_start = position
        elif chunk is _END_GENERATION:
            tagged.append((tag_start, position))
        else:
            if turn is not None and start < position:
                blocks[turn] = (blocks[turn][0] if turn in blocks else start, position)
            turn, start = outer.pop() if chunk is _END_LOOP else chunk.turn, position
    return "".join(chunks), blocks, tagged


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, without the cost of finding the same answers again for each turn."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._verdicts: dict[tuple[type, str], bool] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) in (_Turn, dict) and attribute not in _TURN_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = (type(obj), attr)  # all that Jinja's verdict depends on
        if key not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


_TURN_ATTRIBUTES = frozenset(dir(_Turn))


def _environment() -> jinja2.Environment:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTags, loopcontrols]
    )
    environment.filters |= {"tojson": _to_json, "_turn_mark": _turn_mark}
    environment.globals |= {**_MARKS, "raise_exception": _raise, "strftime_now": _format_today}
    return environment


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML. The order of the arguments is transformers'."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@jinja2.pass_context
def _format_today(context: Context, layout: str) -> str:
    today = context.get("today")
    return (datetime.fromisoformat(today) if today else datetime.now()).strftime(layout)
