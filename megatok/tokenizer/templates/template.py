"""Rendering a conversation as transformers does, while noting which turn wrote which text."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from megatok.errors import ConfigError, TokenizationError, first_line
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.templates.messages import Message

# Some templates print the date, and the same input must give the same files on any day.
FIXED_DATE = {"today": "2025-01-01"}


class Rendering(NamedTuple):
    """The text, and what is known of its assistant turns."""

    text: str
    blocks: dict[int, Span]
    """By a turn's index: all that the template wrote while its loop was there, header included."""
    tagged: list[Span]
    """What it wrote between `{% generation %}` tags."""


class Renderer(ABC):
    source: str
    """The template's text, if it is known."""

    @abstractmethod
    def render(
        self, messages: Sequence[Message], options: Mapping[str, Any], *, prompt: bool = False
    ) -> Rendering:
        """`prompt` asks for the generation prompt."""


class JinjaRenderer(Renderer):
    """A Hugging Face chat template. `variables` are the names of special tokens."""

    def __init__(self, source: str, variables: Iterable[tuple[str, str]]) -> None:
        self.source = source
        self._variables = {"tools": None, "documents": None, **dict(variables)}
        environment = _environment()
        try:
            tree = _MarkLoops().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            line = f" (line {error.lineno})" if hasattr(error, "lineno") else ""
            raise ConfigError(
                f"The chat template is not valid Jinja{line}: {first_line(error)} Mend it, or "
                "give another with --chat-template."
            ) from error
        # Some templates for vision models read content only as a list of parts.
        self._wants_parts = False
        if not self._shows_content():
            self._wants_parts = True
            self._wants_parts = self._shows_content()

    def _shows_content(self) -> bool:
        try:
            return "Kwaz" in self.render([{"role": "user", "content": "Kwaz"}], {}).text
        except TokenizationError:
            return False

    def render(
        self, messages: Sequence[Message], options: Mapping[str, Any], *, prompt: bool = False
    ) -> Rendering:
        turns = [_Turn(message) for message in messages]
        for index, turn in enumerate(turns):
            turn._index = index
            if self._wants_parts and isinstance(turn.get("content"), str):
                turn["content"] = [{"type": "text", "text": turn["content"]}]
        given = {**self._variables, **options, "messages": turns, "add_generation_prompt": prompt}
        try:
            chunks = list(self._template.generate(given))
        except Exception as error:  # a template can fail in any way that Python can
            raise _refusal(error) from error
        text, blocks, tagged = _follow(chunks)
        if min(blocks, default=0) < 0:  # copies of the turns: only their order tells which is which
            answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
            is_one_each = len(answers) == len(blocks)
            blocks = dict(zip(answers, blocks.values(), strict=True)) if is_one_each else {}
        return Rendering(text, blocks, tagged)


jinja_renderer = lru_cache(maxsize=16)(JinjaRenderer)


class CalledRenderer(Renderer):
    """An object's own method. It shows no template, so nothing is known of the turns."""

    source = ""

    def __init__(self, call: Callable[..., str]) -> None:
        self._call = call

    def render(
        self, messages: Sequence[Message], options: Mapping[str, Any], *, prompt: bool = False
    ) -> Rendering:
        try:
            text = self._call([*map(dict, messages)], add_generation_prompt=prompt, **options)
        except Exception as error:
            raise _refusal(error) from error
        return Rendering(text, {}, [])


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
    mark.turn = item._index if type(item) is _Turn else -id(item)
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


def _follow(chunks: list[str]) -> Rendering:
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
    return Rendering("".join(chunks), blocks, tagged)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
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
