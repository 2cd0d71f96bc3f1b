"""What Megatron reads from a tokenizer, beside its three verbs and its special ids."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

from megatok.errors import ConfigError, ExportError, TokenizationError
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.core.decoding import Ids

if TYPE_CHECKING:
    from megatok.tokenizer.templates.encoder import ConversationEncoder


class MegatronMembers(Codec):
    """The part of `Tokenizer` that is there for Megatron's code alone."""

    @abstractmethod
    def huggingface_files(self) -> dict[str, bytes]: ...

    @abstractmethod
    def conversation_encoder(
        self, template: str | None = None, *, tools: object = None
    ) -> "ConversationEncoder": ...

    library = "megatok"
    """megatron.rl changes the pad token of the libraries that it knows by name."""

    @property
    def eos_id(self) -> int | None:
        return self.eod if self.eos is None else self.eos

    bos_id = property(attrgetter("bos"))
    cls_id = property(attrgetter("cls"))
    mask_id = property(attrgetter("mask"))
    pad_id = property(attrgetter("pad"))
    sep_id = property(attrgetter("sep"))
    unk_id = property(attrgetter("unk"))

    def get_special_tokens(self) -> dict[str, int]:
        """The tokens that are found in text by their whole spelling, with their ids."""
        return dict(self.all_markers())

    def tokenize_files(self, paths: object, field: str = "text") -> NoReturn:
        """preprocess_data_fast.py calls this."""
        raise ConfigError(
            "megatok tokenizes whole files with its own command. Run 'megatok preprocess' with "
            "the flags of preprocess_data_fast.py."
        )

    @property
    def _prompt_config(self) -> SimpleNamespace:
        """With this, examples/multimodal cuts the BOS off its tile tags."""
        return SimpleNamespace(has_bos=bool(self.prefix))

    @cached_property
    def _tokenizer(self) -> "MegatronView":
        """Megatron's FIM dataset and inference servers reach for this private attribute."""
        return MegatronView(self)


class MegatronView:
    """A tokenizer under the method names of Megatron's library wrappers."""

    def __init__(self, owner: MegatronMembers) -> None:
        self._owner = owner

    def text_to_ids(self, text: str) -> list[int]:
        return self._owner.tokenize(text)

    def ids_to_text(self, ids: Ids, remove_special_tokens: bool | None = None) -> str:
        return self._owner.detokenize(ids, skip_special_tokens=bool(remove_special_tokens))

    def tokens_to_ids(self, tokens: str | Sequence[str]) -> int | list[int]:
        return self._id_of(tokens) if isinstance(tokens, str) else list(map(self._id_of, tokens))

    def _id_of(self, token: str) -> int:
        found = self._owner.token_id(token)
        if found is None:
            found = self._owner.vocab.get(token.encode())  # TikToken's ordinary tokens
        if found is None:  # Megatron's wrappers answer with unk, which FIM would then train on
            raise TokenizationError(
                f"{token!r} is not a token of this vocabulary. Name one that is, or add it with "
                "--tokenizer-special-tokens."
            )
        return found

    @cached_property
    def tokenizer(self) -> Any:
        """The same tokenizer as a `PreTrainedTokenizerFast`, which streaming needs, or None."""
        from megatok.tokenizer.formats.transformers_folder import to_transformers

        try:
            # Around images, servers hand it rendered text, whose control tokens must be parsed.
            inner = to_transformers(self._owner.huggingface_files(), split_special_tokens=False)
        except ExportError:
            return None
        # Servers prefer it for prompts too, which must be those of training.
        inner.apply_chat_template = self._prompt
        return inner

    def _prompt(self, conversation: object, **options: Any) -> str | list[int]:
        from megatok.tokenizer.templates.encoder import apply_chat_template

        template = options.pop("chat_template", None)
        encoder = self._owner.conversation_encoder(template, tools=options.get("tools"))
        return apply_chat_template(encoder, conversation, options, text_is_parsed=True)
