"""The steps of every conversation: check, adapt, disguise, render, audit, encode, mask."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatok.errors import ConfigError, TokenizationError
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.core.markers import Span, Spellings
from megatok.tokenizer.core.spans import Place
from megatok.tokenizer.templates import media, probes
from megatok.tokenizer.templates.audit import (
    REASONING_STRIPPED,
    audit,
    check_answers_whole,
    stripped_reasoning,
)
from megatok.tokenizer.templates.disguise import ControlSpellings, Disguise, control_spellings
from megatok.tokenizer.templates.masks import Transcript, sample_of, touching
from megatok.tokenizer.templates.messages import (
    MEDIA_PARTS,
    REASONING_MARKERS,
    Message,
    Parts,
    checked_messages,
)
from megatok.tokenizer.templates.prompt_formats import IMAGE
from megatok.tokenizer.templates.renderers import (
    RESERVED_OPTIONS,
    MethodRenderer,
    Renderer,
    Rendering,
    jinja_renderer,
)
from megatok.tokenizer.templates.sample import Sample
from megatok.tokenizer.templates.spans import trained_spans, unserved_turns
from megatok.tokenizer.templates.tool_styles import ANSWERED, ASKED, tool_style

CONTROLS_AS_TEXT = "conversations with control tokens kept as text"
ADDED_TOKENS_PARSED = "conversations in which a prompt spells an added token, which gets its id"
TOOLS_DROPPED = "conversations whose tool definitions the template drops"
CALLS_WITHOUT_END = "tool calls after which the template writes no end of turn"
PROMPT_NOT_TRAINED = "turns that ask to be trained but are not the assistant's"
PROMPT_SPLIT_OTHERWISE = "turns after a prompt whose end a server splits into other tokens"
UNREAD_FIELD = "conversations with a field {!r:.40} in a turn, which nothing reads"

_CUT_HERE = "Kwyzzurv "  # its space shows whether the template trims
# transformers acts on these. As variables of the template they would do nothing, in silence.
_UNSUPPORTED_ARGUMENTS = (
    *("padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
)


class ConversationEncoder:
    """One tokenizer with one template.

    Args:
        parsed: The control tokens that content may spell; None is all of them.
        image_tags: What goes around `<image>`; None if the tokenizer has no such token.
        system_message: A system turn to put first, in place of any that is given.
        trains_role_markers: Whether the next role's marker ends a turn that has no end of its own.
        defaults: Variables for the template, unless the options give others.
        pad: An id that must not be trained.
    """

    def __init__(
        self,
        tokenizer: Codec,
        renderer: Renderer,
        *,
        parsed: Collection[str] | None = (),
        image_tags: tuple[str, str] | None = None,
        system_message: str | None = None,
        trains_role_markers: bool = True,
        defaults: Mapping[str, Any] = {},
        pad: int | None = None,
    ) -> None:
        self.tokenizer, self.renderer = tokenizer, renderer
        self._tool_style = tool_style(renderer)
        self._image_tags, self._system_message = image_tags, system_message
        self._trains_role_markers, self._pad = trains_role_markers, pad
        self._defaults = defaults
        self._markers = tokenizer.all_markers()
        self._hidden: frozenset[str] = frozenset()
        self._unprotected: list[str] = []
        self._changed_headers: dict[str, bool] = {}
        controls = tokenizer.control_tokens()
        # Added tokens that are not special are parsed wherever they stand, as servers do.
        ordinary = [name for name in self._markers.keys() - controls if len(name.strip()) > 2]
        if parsed is not None:
            motion, frame = tokenizer.unpadded_layout.motion, turn_frame(renderer)
            self._hidden = frozenset(
                name
                for name, token_id in controls.items()
                if name in frame or not (name in parsed or any(token_id in ids for ids in motion))
            )
            self._unprotected = sorted(name for name in ordinary if name in frame)
        self._controls = control_spellings(self._hidden)
        self._added = Spellings(name for name in ordinary if probes.TAG.fullmatch(name))
        self._parses_image_tag = image_tags is not None and IMAGE not in self._hidden

    def render(
        self,
        checked: Sequence[Message],
        options: Mapping[str, Any],
        *,
        prompt: bool,
        masks: bool,
        last_turn_only: bool = False,
        comes_with: Collection[str] = (),
    ) -> Transcript:
        """`comes_with` holds `image` or `video` if there are some, which `<image>` then places."""
        messages, notes = [each.copy() for each in checked], Counter[str]()
        if not options.get("tools") and (tools := self._tool_style.take_tools(messages[0])):
            options = {**options, "tools": tools}
        if self._system_message is not None:
            if messages[0]["role"] == "system":
                del messages[0]
            messages.insert(0, {"role": "system", "content": self._system_message})
        if reserved := [name for name in RESERVED_OPTIONS if name in options]:
            raise TokenizationError(f"{reserved[0]!r} cannot be a template option. Remove it.")
        options = {
            name: value
            for name, value in {**self._defaults, **options}.items()
            if value is not None
        }
        if options.get("tools"):
            options["tools"] = self._tool_style.tools(options["tools"])
            if not self._tool_style.writes_tools:
                notes[TOOLS_DROPPED] = 1
        self._tool_style.adapt(messages, notes)
        self._check_added_tokens(messages, notes)

        disguise = Disguise(self._controls, (self.renderer.source, messages, options))
        given = Counter[str]()
        tagged = {*comes_with, "image"} if self._parses_image_tag else comes_with
        try:
            options = disguise.value(options)
            messages = [self._disguised(each, disguise, tagged, given) for each in messages]
        except RecursionError:
            raise TokenizationError("The conversation is nested too deeply. Flatten it.") from None
        if disguise.spelled:
            notes[CONTROLS_AS_TEXT] = 1

        def render(turns: Sequence[Message]) -> Rendering:
            whole = self.renderer.render(turns, options, prompt=prompt)
            return probes.with_blocks(self.renderer, turns, options, whole) if masks else whole

        rendering = render(messages)
        for note in audit(self.renderer, messages, rendering, render, self._controls, masks=masks):
            notes[note] += 1
        for field in sorted(rendering.unread):
            notes[UNREAD_FIELD.format(field)] = 1
        turns = _trained_turns(messages, notes, last_only=last_turn_only)
        if stripped := stripped_reasoning(messages, rendering, turns):
            notes[REASONING_STRIPPED] = stripped

        text, trained = rendering.text, list[Span]()
        if masks:
            check_answers_whole(messages, rendering, turns)
            trained, appended = trained_spans(
                self.renderer,
                messages,
                options,
                rendering,
                turns,
                prompt=prompt,
                role_markers=self.role_markers,
            )
            text += appended
            for note in unserved_turns(self.renderer, messages, options, rendering, turns):
                notes[note] += 1
            if turns and self._answer_changes_prompt(options):
                notes[PROMPT_SPLIT_OTHERWISE] = len(turns)
            lone_calls = sum(len(messages[index].get("tool_calls", ())) == 1 for index in turns)
            if lone_calls and probes.forgets_end_of_lone_call(self.renderer):
                notes[CALLS_WITHOUT_END] = lone_calls
        found = media.media_in(text, self._markups, given, self._markers) if given or tagged else []
        text, literal = disguise.lift(text)
        self.tokenizer.check_content(text)
        return Transcript(text, literal, trained, found, notes)

    def prompt(
        self, checked: Sequence[Message], options: Mapping[str, Any], *, continued: bool = False
    ) -> Transcript:
        """What a model goes on from: a new turn's header, or the `continued` last turn."""
        if not continued:
            return self.render(checked, options, prompt=True, masks=False)
        *before, last = checked
        content = last.get("content")
        if isinstance(content, Parts):
            content = content._replace(texts=[*content.texts[:-1], content.texts[-1] + _CUT_HERE])
        elif isinstance(content, str) and "tool_calls" not in last:
            content += _CUT_HERE
        else:
            raise TokenizationError("Only a turn that ends with text can be continued. Give one.")
        whole = self.render(
            [*before, last | {"content": content}], options, prompt=False, masks=False
        )
        end = whole.text.rindex(_CUT_HERE.rstrip())
        is_trimmed = not whole.text.startswith(_CUT_HERE, end)
        return whole.up_to(len(whole.text[:end].rstrip()) if is_trimmed else end)

    def encode(self, transcript: Transcript, place: Place = Place.WHOLE) -> Sample:
        """Through the reference. `sample` takes an engine's result instead."""
        ids, spans = self.tokenizer.encode_spans(
            transcript.text, literal=transcript.literal, place=place
        )
        edges = np.fromiter(chain.from_iterable(spans), np.int64, 2 * len(spans))
        return self.sample(transcript, np.array(ids, np.int64), edges[::2], edges[1::2])

    def sample(
        self,
        transcript: Transcript,
        ids: NDArray[Any],
        starts: NDArray[np.int64],
        ends: NDArray[np.int64],
    ) -> Sample:
        """For the ids of `transcript.text` and the characters of each."""
        if transcript.literal:
            self._check_kept_as_text(transcript, ids, starts, ends)
        sample = sample_of(transcript, ids, starts, ends, self.tokenizer.special_ids)
        if self._pad is not None and np.count_nonzero(sample.mask[ids == self._pad]):
            raise TokenizationError(
                f"A trained turn holds the pad token {self.tokenizer.inv_vocab[self._pad]}, whose "
                "loss Megatron drops. Remove it from the conversation, or give another pad_token."
            )
        return sample

    @cached_property
    def role_markers(self) -> dict[str, str]:
        """The markers that end an answer, if the template has no end of turn."""
        found = probes.role_markers(self.renderer) if self._trains_role_markers else {}
        return {role: each for role, each in found.items() if each.strip() in self._markers}

    def _answer_changes_prompt(self, options: Mapping[str, Any]) -> bool:
        """Two line breaks are one token at the end of a text for GPT-2, and two before a word."""
        switches = probes.switches_of(options)
        header = probes.question_prompt(self.renderer, switches)
        if header not in self._changed_headers:
            self._changed_headers[header] = self._example_changes_prompt(dict(switches))
        return self._changed_headers[header]

    def _example_changes_prompt(self, options: Mapping[str, Any]) -> bool:
        prompt = self.renderer.render([ASKED], options, prompt=True).text
        whole = self.renderer.render([ASKED, ANSWERED], options).text
        try:
            served, trained = (self.tokenizer.encode_spans(each).ids for each in (prompt, whole))
        except TokenizationError:  # a vocabulary of symbols cannot spell the example's words
            return False
        return whole.startswith(prompt) and trained[: len(served)] != served

    @cached_property
    def _markups(self) -> dict[str, media.Markup]:
        found = {kind: media.template_markup(self.renderer, kind) for kind in MEDIA_PARTS}
        if self._image_tags and (any(self._image_tags) or not found["image"]):
            found["image"] = media.Markup(IMAGE, *self._image_tags)
        return {kind: markup for kind, markup in found.items() if markup}

    def _disguised(
        self, message: Message, disguise: Disguise, tagged: Collection[str], given: Counter[str]
    ) -> Message:
        """`message` as the template is to see it. `given` counts its images and videos."""
        content = message.get("content")
        if tagged and isinstance(content, str) and any(f"<{kind}>" in content for kind in tagged):
            parts = media.split_at_tags(content, {k: self._markup(k) for k in sorted(tagged)})
            content = self._with_media(parts, message["role"], disguise, given)
        elif isinstance(content, Parts):
            content = self._with_media(content, message["role"], disguise, given)
        elif len(message) == 2 and type(content) is str:
            message["content"] = disguise.text(content)
            return message
        else:
            disguised: Message = disguise.value(message)
            return disguised
        return {**disguise.value(message | {"content": ""}), "content": content}

    def _with_media(self, parts: Parts, role: str, disguise: Disguise, given: Counter[str]) -> Any:
        if parts.kinds and role == "assistant":
            raise TokenizationError(
                f"An assistant turn holds <{parts.kinds[0]}>. Move the {parts.kinds[0]} to a user "
                "turn; to keep the word as text, give it in a text part."
            )
        given.update(parts.kinds)
        markups = {kind: self._markup(kind) for kind in parts.kinds}
        texts = [disguise.text(text, self._controls_in_parts) for text in parts.texts]
        return media.content_for(Parts(texts, parts.kinds), markups)

    @cached_property
    def _controls_in_parts(self) -> ControlSpellings:
        """Typed parts say where the images are, so their texts place none."""
        placeholders = {markup.placeholder for markup in self._markups.values()}
        if self._image_tags:
            placeholders.add(IMAGE)
        return control_spellings(self._hidden | (placeholders & self._markers.keys()))

    def _markup(self, kind: str) -> media.Markup:
        markup = self._markups.get(kind)
        if markup is None and kind == "image":
            raise TokenizationError(
                f"A message holds an image, but the chat template writes none and this tokenizer "
                f"has no {IMAGE} token. Use MultimodalTokenizer, or a vision model's template."
            )
        if markup is None:
            raise TokenizationError(
                "A message holds a video, but the chat template writes none. Use one that does, "
                "or give the frames as images."
            )
        if markup.placeholder not in self._markers:
            raise TokenizationError(
                f"The chat template writes {markup.placeholder} for each {kind}, which is no token "
                "of this vocabulary. Use the template's tokenizer, or add it as a special token."
            )
        return markup

    def _check_added_tokens(self, messages: list[Message], notes: Counter[str]) -> None:
        everything = repr(messages) if self._unprotected else ""
        for marker in self._unprotected:
            if repr(marker)[1:-1] in everything:
                raise TokenizationError(
                    f"A message spells {marker}, which marks turns in this template but is no "
                    "special token, and so cannot stay text. Remove it from the conversation."
                )
        if self._added:
            prompts = (str(each["content"]) for each in messages if each["role"] != "assistant")
            if self._added.occur_in("\n".join(prompts)):
                notes[ADDED_TOKENS_PARSED] = 1

    def _check_kept_as_text(
        self,
        transcript: Transcript,
        ids: NDArray[Any],
        starts: NDArray[np.int64],
        ends: NDArray[np.int64],
    ) -> None:
        """A tokenizer's own code may parse control tokens whatever it is told."""
        runs = touching(transcript.literal, starts, ends)
        for (position, _), (first, stop) in zip(transcript.literal, runs, strict=True):
            for token_id in self.tokenizer.special_ids.intersection(ids[first:stop].tolist()):
                name = self.tokenizer.control_names.get(token_id)
                if name and transcript.text.startswith(name, position):
                    raise TokenizationError(
                        f"A message spells {name}, and this tokenizer's own code makes the control "
                        "token of it wherever it stands. Remove it from the conversation, or allow "
                        "that with --special-tokens-in-text parse."
                    )


def _trained_turns(messages: list[Message], notes: Counter[str], *, last_only: bool) -> list[int]:
    answers = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            answers.append(index)
        elif message.get("train"):
            notes[PROMPT_NOT_TRAINED] += 1
    if last_only:
        answers = answers[-1:]
    return [index for index in answers if messages[index].get("train", True)]


def renderer_for(
    tokenizer: Codec, template: str | None, method: Callable[..., str] | None = None
) -> Renderer:
    """For a Jinja template, or for a tokenizer's own way to render, which may run that template."""
    jinja = None
    if template:
        variables = tuple(
            (
                f"{role}_token",
                tokenizer.control_names.get(token_id) or tokenizer.inv_vocab[token_id],
            )
            for role, token_id in tokenizer.roles.named().items()
        )
        jinja = jinja_renderer(template, variables)
    if method:
        return MethodRenderer(method, jinja)
    if jinja is None:
        raise ConfigError(
            "This tokenizer has no chat template. Give one with --chat-template, or choose a "
            "prompt format that brings its own."
        )
    return jinja


def turn_frame(renderer: Renderer) -> str:
    """Text that holds every token with which the template opens or ends a turn."""
    try:
        frame = probes.ending(renderer, ()).between
    except TokenizationError:  # it may still serve for ids alone
        frame = renderer.source
    return re.sub("|".join(REASONING_MARKERS), "", frame)  # those are the assistant's to say


def apply_chat_template(
    encoder: ConversationEncoder,
    conversation: object,
    arguments: Mapping[str, Any],
    *,
    text_is_parsed: bool = False,
) -> str | list[int]:
    """The ids or the text of a conversation. `arguments` are the keywords that transformers takes.

    `text_is_parsed` says that the caller will take every control token in the text for real.
    """
    options = dict(arguments)
    tokenize = options.pop("tokenize", True)
    prompt = options.pop("add_generation_prompt", False)
    for name in filter(options.get, _UNSUPPORTED_ARGUMENTS):
        raise ConfigError(f"megatok's apply_chat_template does not take {name}. Leave it out.")
    messages = checked_messages(conversation)
    continued = options.pop("continue_final_message", False)
    if continued and prompt:
        raise ConfigError("continue_final_message excludes add_generation_prompt. Drop one.")
    if continued:
        transcript = encoder.prompt(messages, options, continued=True)
    else:
        transcript = encoder.render(messages, options, prompt=prompt, masks=False)
    if tokenize:
        ids: list[int] = encoder.encode(transcript).ids.tolist()
        return ids
    if text_is_parsed and transcript.notes[CONTROLS_AS_TEXT]:
        raise TokenizationError(
            "A message spells a control token, which cannot stay text in a request with images. "
            "Remove it from the conversation."
        )
    return transcript.text
