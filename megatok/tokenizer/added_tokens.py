"""A user's own tokens and roles, given to any tokenizer without moving an id."""

from collections.abc import Mapping, Sequence
from typing import Any

from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.formats.tokenizer_json import Definition, template


class AddedTokens(ExtendedTokenizer):
    """`base` with `tokens` appended. Unlike those of a Megatron type, no model has learned them.

    Args:
        ordinary: Those of `tokens` that are not special.
        additional: Those of the others that join the base's additional special tokens.
        roles: Role names to spellings. A new BOS or EOS takes the old one's place around a text.
        parse_special: Whether a document that spells one of the special `tokens` gets its id.
    """

    backend = "added"

    def __init__(
        self,
        base: Tokenizer,
        *,
        tokens: Sequence[str],
        ordinary: Sequence[str],
        additional: Sequence[str] = (),
        roles: Mapping[str, str] | None = None,
        parse_special: bool,
    ) -> None:
        self._own_additional = list(additional)
        inherited = [base.inv_vocab[each] for each in base.roles.additional]
        super().__init__(
            base,
            tokens=tokens,
            ordinary=ordinary,
            additional=[*inherited, *additional],
            roles=roles,
            parse_special=parse_special,
        )
        self.prefix = _replaced(base.prefix, base.bos, self.bos)
        self.suffix = _replaced(base.suffix, base.eos, self.eos)

    def _arguments(self) -> dict[str, Any]:
        arguments = super()._arguments() | {"additional": self._own_additional}
        del arguments["reopen"]
        if not arguments["roles"]:  # stored fingerprints were taken without this key
            del arguments["roles"]
        return arguments

    def _edit_definition(self, definition: Definition) -> None:
        if (self.prefix, self.suffix) != (self.base.prefix, self.base.suffix):
            edges = ({self.inv_vocab[i]: i for i in ids} for ids in (self.prefix, self.suffix))
            definition["post_processor"] = template(*edges)


def _replaced(ids: Sequence[int], old: int | None, new: int | None) -> tuple[int, ...]:
    return tuple(new if each == old and new is not None else each for each in ids)


def with_added_tokens(
    tokenizer: Tokenizer,
    *,
    ordinary: Sequence[str] = (),
    special: Sequence[str] = (),
    parse_special: bool = True,
    roles: Mapping[str, str] | None = None,
) -> Tokenizer:
    """`tokenizer` with these tokens after all of its own, in that order, and these roles."""
    is_plain = type(tokenizer) in (ExtendedTokenizer, AddedTokens)
    wrapper = tokenizer if isinstance(tokenizer, ExtendedTokenizer) and not is_plain else None
    # A wrapper for conversations or motion has methods of its own, so it stays outermost. It
    # keeps its ids because it finds its tokens in the new base.
    base = _base_with_its_tokens(wrapper) if wrapper else tokenizer
    extended: Tokenizer = AddedTokens(
        base,
        tokens=[*ordinary, *special],
        ordinary=ordinary,
        additional=special,
        roles=roles,
        parse_special=parse_special if special else base.parse_special,
    )
    if wrapper:
        parsed_before = wrapper.base.parse_special
        if extended.parse_special != parsed_before:  # the wrapper takes its own rule from this
            extended = AddedTokens(extended, tokens=[], ordinary=[], parse_special=parsed_before)
        extended = wrapper.rebuilt_over(extended, pad_token=(roles or {}).get("pad"))
    extended.context = tokenizer.context
    return extended


def _base_with_its_tokens(wrapper: ExtendedTokenizer) -> Tokenizer:
    tokens = wrapper.new_tokens
    if not tokens:
        return wrapper.base
    ordinary = [token for token in tokens if wrapper.markers[token] not in wrapper.special_ids]
    return AddedTokens(
        wrapper.base, tokens=tokens, ordinary=ordinary, parse_special=wrapper.parse_special
    )
