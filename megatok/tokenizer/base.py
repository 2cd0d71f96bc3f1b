"""`Tokenizer`: a codec that can be saved, chat and serve Megatron. `Wrapper`: one over another."""

import os
import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from megatok.errors import ConfigError, ExportError, FileError, MismatchError, TokenizationError
from megatok.tokenizer.core import fingerprint
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.core.layout import Padding
from megatok.tokenizer.formats import saved_folder, stock_check, stock_files, transformers_folder
from megatok.tokenizer.megatron_view import MegatronMembers

if TYPE_CHECKING:
    from megatok.tokenizer.engines.encoder import Encoder
    from megatok.tokenizer.templates.encoder import ConversationEncoder
    from megatok.tokenizer.templates.renderers import Renderer

# The class of each backend. A saved folder can name only a backend, never a module. Ours are
# given by name, so that they are imported on demand; users' classes enter when they are defined.
BACKENDS: dict[str, "str | type[Tokenizer]"] = {
    "added": "megatok.tokenizer.added_tokens:AddedTokens",
    "bytes": "megatok.tokenizer.byte_level:ByteLevelTokenizer",
    "character": "megatok.tokenizer.character.tokenizer:CharacterTokenizer",
    "extended": "megatok.tokenizer.extended:ExtendedTokenizer",
    "foreign": "megatok.tokenizer.foreign:ForeignTokenizer",
    "motion": "megatok.tokenizer.motion.tokenizer:MotionTokenizer",
    "multimodal": "megatok.tokenizer.chat.tokenizers:MultimodalTokenizer",
    "null": "megatok.tokenizer.null:NullTokenizer",
    "null-multimodal": "megatok.tokenizer.null:NullMultimodalTokenizer",
    "opaque": "megatok.tokenizer.foreign:OpaqueTokenizer",
    "pruned": "megatok.tokenizer.pruned.tokenizer:PrunedTokenizer",
    "sentencepiece": "megatok.tokenizer.sentencepiece:SentencePieceTokenizer",
    "sft": "megatok.tokenizer.chat.tokenizers:SFTTokenizer",
    "symbolic": "megatok.tokenizer.symbolic:SymbolicTokenizer",
    "tiktoken": "megatok.tokenizer.tiktoken:TikTokenizer",
    "tokenizers": "megatok.tokenizer.huggingface:HuggingFaceTokenizer",
}
CHARACTERS_THAT_PAY_FOR_ENGINE = 4_000_000  # loading one takes about as long as encoding these
_FEWEST_CHARACTERS_FOR_ENGINE = 4_000  # in one batch: each call has a fixed cost
_WAYS_TO_ENCODE = {"tokenize", "_encode", "_encode_plain"}


@dataclass(frozen=True, kw_only=True)
class Context:
    """What the builder knows about a tokenizer. None of it changes an id of a plain text."""

    tokenizer_type: str | None = None
    megatron_compat: str | None = None
    chat_template: str | None = None
    named_templates: Mapping[str, str] | None = None
    """The other chat templates that came with it, such as `tool_use`."""
    engine: Literal["auto", "reference"] = "auto"
    padding: Padding = field(default_factory=Padding)


class Tokenizer(MegatronMembers):
    """Text to ids and back, with everything that Megatron reads from a tokenizer.

    A backend sets `backend`, calls the constructor and supplies the four abstract methods.
    """

    context = Context()
    _characters_batched = 0

    _file_names: ClassVar[Mapping[str, str]] = {}
    """For each argument that is bytes, the file to save it in."""

    def __init_subclass__(cls) -> None:
        if "backend" in vars(cls):
            _register(cls)
        # Engines and Hugging Face's files would give the parent's ids, not this class's.
        if not cls.__module__.startswith("megatok.") and vars(cls).keys() & _WAYS_TO_ENCODE:
            for name in {"describe", "huggingface_files"} - vars(cls).keys():
                setattr(cls, name, getattr(Tokenizer, name))

    def note(self, **facts: Any) -> None:
        """Replace `context` by one in which these fields differ."""
        self.context = replace(self.context, **facts)

    @property
    def padding(self) -> Padding:
        return self.context.padding

    # What a backend must supply, beside the codec's three methods, and what it may refine.

    @abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """The keyword arguments that build this tokenizer again: JSON, bytes or a Tokenizer.

        They are what is pickled, saved and broadcast, so their names are a stored format.
        """

    @classmethod
    def _restore(cls, arguments: dict[str, Any], *, trust_remote_code: bool) -> Self:
        return cls(**arguments)

    def _rules(self) -> dict[str, Any]:
        """What decides the ids, beside the vocabulary, the roles, the prefix and the suffix."""
        return {
            name: value.fingerprint if isinstance(value, Tokenizer) else value
            for name, value in self._arguments().items()
        }

    def huggingface_files(self) -> dict[str, bytes]:
        """This tokenizer as Hugging Face's files, to build on. ExportError if it has none."""
        raise ExportError(f"A {type(self).__name__} has no form as a tokenizer.json.")

    def snapshot(self) -> Self:
        """What a wrapper keeps as its base: a copy, if this tokenizer's vocabulary can change."""
        return self

    def warnings(self) -> list[str]:
        """What about this tokenizer is likely to be a mistake. The builder logs it."""
        return []

    def _renamed_arguments(self, names: Mapping[str, str]) -> dict[str, Any]:
        """`_arguments`, with new spellings for some tokens. This finds them in lists and bases."""
        arguments = self._arguments()
        for name, value in arguments.items():
            if isinstance(value, Tokenizer):
                below = {old: new for old, new in names.items() if value.token_id(old) is not None}
                arguments[name] = value.renamed(below) if below else value
            elif isinstance(value, list):
                arguments[name] = [names.get(each, each) for each in value]
        return arguments

    def renamed(self, names: Mapping[str, str]) -> Self:
        """A tokenizer like this one, in which the special tokens `names` are spelled anew."""
        tokenizer = self._restore(self._renamed_arguments(names), trust_remote_code=False)
        tokenizer.context = self.context
        return tokenizer

    # Batches.

    def tokenize_batch(
        self, texts: Iterable[str], *, bos: bool | None = None, eos: bool | None = None
    ) -> list[list[int]]:
        """What `tokenize` gives for each text. Once much text has come, an engine does the work."""
        if isinstance(texts, str):
            raise TokenizationError("tokenize_batch got one string. Use tokenize, or give a list.")
        texts = list(texts)
        if not self._engine_pays(texts):
            return [self.tokenize(text, bos=bos, eos=eos) for text in texts]
        before, after = self.edges(bos=bos, eos=eos)
        try:
            return self._batch_encoder.encode(texts).rows(before, after)
        except MismatchError as error:
            raise MismatchError(
                f"{error} Earlier batches may hold wrong ids too. Build the tokenizer with the "
                "option engine='reference', and encode them again."
            ) from error

    def _engine_pays(self, texts: list[str]) -> bool:
        try:
            characters = sum(map(str.__len__, texts))
        except TypeError:  # `tokenize` takes a conversation, and names what else it finds
            return False
        if characters < _FEWEST_CHARACTERS_FOR_ENGINE or self.context.engine == "reference":
            return False
        self._characters_batched += characters
        is_due = self._characters_batched >= CHARACTERS_THAT_PAY_FOR_ENGINE
        return is_due and self._batch_encoder.load() != "reference"

    @cached_property
    def _batch_encoder(self) -> "Encoder":
        from megatok.tokenizer.engines.encoder import Encoder

        return Encoder(self.describe(), self)

    # Conversations. Their modules are imported on demand: Jinja and numpy slow the start.

    @property
    def chat_template(self) -> str | None:
        return self.context.chat_template

    def chosen_template(self, template: str | None = None, *, tools: object = None) -> str | None:
        """The Jinja text that transformers would take. `template` is text, a name or None."""
        named = self.context.named_templates or {}
        if not template and tools and "tool_use" in named:
            return named["tool_use"]
        if not template or (template == "default" and self.chat_template):
            return self.chat_template
        return named.get(template, template)

    def rendering_method(self, template: str | None) -> Callable[..., str] | None:
        """Code that came with the vocabulary and must render in place of `template`, if any."""
        return None

    def renderer(self, template: str | None = None) -> "Renderer":
        from megatok.tokenizer.templates.encoder import renderer_for

        source = self.chosen_template(template)
        return renderer_for(self, source, self.rendering_method(source))

    def conversation_encoder(
        self, template: str | None = None, *, tools: object = None
    ) -> "ConversationEncoder":
        from megatok.tokenizer.templates.encoder import ConversationEncoder

        return ConversationEncoder(self, self.renderer(self.chosen_template(template, tools=tools)))

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        chat_template: str | None = None,
        **options: Any,
    ) -> str | list[int]:
        """The ids of a prompt, or with `tokenize=False` its text. Options reach the template."""
        from megatok.tokenizer.templates.encoder import apply_chat_template

        encoder = self.conversation_encoder(chat_template, tools=options.get("tools"))
        return apply_chat_template(encoder, conversation, options)

    # Identity and storage.

    @cached_property
    def vocabulary_digests(self) -> list[str]:
        return fingerprint.vocabulary_digests(self.meanings())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and the rules: equal fingerprints give equal ids."""
        rules = {
            "backend": self.backend,
            "roles": asdict(self.roles),
            "edges": [self.prefix, self.suffix],
            "rules": self._rules(),
        }
        return fingerprint.fingerprint(self.vocabulary_digests, rules)

    @property
    def unique_identifiers(self) -> dict[str, str]:
        """What Megatron's datasets put into the names of their index caches."""
        return {"class": "megatok.Tokenizer", "fingerprint": self.fingerprint}

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a self-contained folder that `build_tokenizer` restores."""
        files = self.to_files(for_other_tools=True)
        stock_check.check_beside_model(self, files, folder)
        saved_folder.write(files, folder)

    def to_huggingface(self) -> Any:
        """A transformers tokenizer with the same ids, for `Trainer` and its collators."""
        return transformers_folder.for_training(self.autotokenizer_files())

    def autotokenizer_files(self) -> dict[str, bytes]:
        """The files from which stock AutoTokenizer gets the same ids. ExportError if none do."""
        served = self.for_transformers()
        files, for_prompts = served.huggingface_files(), served._writes_control_tokens()
        return stock_files.settled(files, served.special_ids, for_prompts=for_prompts)

    def for_transformers(self) -> "Tokenizer":
        """The tokenizer whose ids a transformers model and its `AutoTokenizer` are to have."""
        return self

    def _writes_control_tokens(self) -> bool:
        """Whether a prompt may spell one."""
        templates = [self.chat_template or "", *(self.context.named_templates or {}).values()]
        written = "".join(templates)
        return any(name in written for name in (*self.control_tokens(), "bos_token", "eos_token"))

    def to_files(self, *, for_other_tools: bool = False) -> dict[str, bytes]:
        """Everything that `loading.from_files` needs, by file name.

        `for_other_tools` adds the files of a saved folder that transformers and Megatron read.
        """
        files: dict[str, bytes] = {}
        node = self._flatten("", files)
        if for_other_tools:
            try:
                theirs = self.autotokenizer_files()
            except ExportError as error:
                theirs = stock_files.refusal(str(error))
            files = saved_folder.signed(theirs) | files
        files = saved_folder.with_index(files, node, self.fingerprint, self.context.megatron_compat)
        return saved_folder.megatron_metadata() | files if for_other_tools else files

    def _flatten(self, folder: str, files: dict[str, bytes]) -> saved_folder.Node:
        """This tokenizer's entry in the index. What it keeps in files is added to `files`."""
        if "backend" not in vars(type(self)):
            raise ConfigError(
                f"{type(self).__name__} names no backend of its own, so it would be restored as "
                f"another class, with other ids. Give it a line such as backend = 'my-name'."
            )
        node = saved_folder.Node(
            self.backend,
            tokenizer_type=self.context.tokenizer_type or type(self).__name__,
            chat_template=self.context.chat_template,
            named_templates=dict(self.context.named_templates or {}) or None,
        )
        for name, value in self._arguments().items():
            if isinstance(value, bytes):
                node.files[name] = folder + self._file_names.get(name, name)
                files[node.files[name]] = value
            elif isinstance(value, Tokenizer):
                node.bases[name] = value._flatten(f"{folder}{name}/", files)
            else:
                node.settings[name] = value
        return node

    @staticmethod
    def restored(
        node: saved_folder.Node, files: Mapping[str, bytes], *, trust_remote_code: bool
    ) -> "Tokenizer":
        """The tokenizer that an entry of a saved folder's index describes."""
        arguments = node.settings | {name: files[path] for name, path in node.files.items()}
        for name, base in node.bases.items():
            arguments[name] = Tokenizer.restored(base, files, trust_remote_code=trust_remote_code)
        backend = _backend_named(node.backend)
        tokenizer = backend._restore(arguments, trust_remote_code=trust_remote_code)
        tokenizer.note(
            tokenizer_type=node.tokenizer_type,
            chat_template=node.chat_template,
            named_templates=node.named_templates,
        )
        return tokenizer

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild = partial(type(self)._restore, trust_remote_code=True)  # a pickle is code already
        return rebuild, (self._arguments(),), {"context": self.context}

    def __repr__(self) -> str:
        name = self.context.tokenizer_type or type(self).__name__
        return f"<{name} of {self.vocab_size} ids>"


class Wrapper(Tokenizer):
    """A tokenizer over another, its `base`, whose chat templates and rules for markers it keeps.

    It uses only the public members of its base, so that any tokenizer can be one:
    `encode_text` and `encode_spans` to encode, `piece` and `marker_piece`
    to decode, and `vocab`, `token_id`, `all_markers`, `meanings` and `unpadded_layout` to look up.
    """

    def __init__(self, base: Tokenizer, **codec: Any) -> None:
        super().__init__(**codec)
        self.base = base.snapshot()
        self.normalized_markers = base.normalized_markers
        self.note(chat_template=base.chat_template, named_templates=base.context.named_templates)

    @cached_property
    def offsets_follow_pieces(self) -> bool:
        return self.base.offsets_follow_pieces

    @property
    def innermost(self) -> Codec:
        return self.base.innermost

    def rendering_method(self, template: str | None) -> Callable[..., str] | None:
        return self.base.rendering_method(template)

    def check_content(self, text: str) -> None:
        self.base.check_content(text)


def _register(cls: type[Tokenizer]) -> None:
    known = BACKENDS.get(cls.backend, cls)
    holder = known if isinstance(known, str) else f"{known.__module__}:{known.__qualname__}"
    # A user's class may be defined again: in a notebook, or by a script that is also imported.
    is_redefined = not holder.startswith("megatok.") and holder.endswith(f":{cls.__qualname__}")
    if holder != f"{cls.__module__}:{cls.__qualname__}" and not is_redefined:
        raise ConfigError(
            f"The backend name {cls.backend!r} belongs to {holder}, whose saved tokenizers would "
            f"be restored as {cls.__name__}. Choose another name."
        )
    BACKENDS[cls.backend] = cls


def _backend_named(name: str) -> type[Tokenizer]:
    if name not in BACKENDS:
        raise FileError(
            f"This tokenizer was saved by the backend {name!r}, which is not known here. "
            "Import the module that defines it first, or upgrade megatok."
        )
    known = BACKENDS[name]
    return pkgutil.resolve_name(known) if isinstance(known, str) else known
