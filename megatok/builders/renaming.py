"""`--rename-tokens`, for every type that has spare tokens."""

import re
from collections.abc import Mapping

from megatok.builders.config import TokenizerConfig
from megatok.errors import ConfigError
from megatok.tokenizer.base import Tokenizer

_BRACKETED = re.compile(r"[<\[].+[>\]]")
_SAID_TO_BE_SPARE = re.compile("unused|reserved", re.IGNORECASE)


def rename_tokens(tokenizer: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    """`tokenizer` with the new spellings in `config`. Those that it has already are passed over."""
    tokenizer = rename_known_tokens(tokenizer, config)
    for entry in config.rename_tokens or ():
        if not any(new in tokenizer.all_markers() for _, new in _readings(entry)):
            raise ConfigError(
                f"--rename-tokens {entry!r:.80} names no token of this vocabulary. Write OLD=NEW, "
                "where OLD is a reserved token. To append a token, use --add-special-tokens."
            )
    return tokenizer


def rename_known_tokens(tokenizer: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    """The same for a base, which a wrapper may yet give more tokens."""
    names: dict[str, str] = {}
    for entry in dict.fromkeys(config.rename_tokens or ()):
        known = [(old, new) for old, new in _readings(entry) if tokenizer.token_id(old) is not None]
        if not known:
            continue
        old, new = known[-1]
        if obstacle := _obstacle(tokenizer, old, new, names):
            raise ConfigError(f"Cannot rename {old!r:.60} to {new!r:.60}: {obstacle}")
        names[old] = new
    if not names:
        return tokenizer
    renamed = tokenizer.renamed(names)
    for old, new in names.items():
        if renamed.token_id(new) != tokenizer.token_id(old) or renamed.token_id(old) is not None:
            raise ConfigError(
                f"Cannot rename {old!r:.60}: a {tokenizer.context.tokenizer_type} spells that "
                "token by a rule of its own. Use --add-special-tokens."
            )
    for role, token_id in tokenizer.roles.named().items():
        if (now := getattr(renamed, role)) != token_id:
            raise ConfigError(
                f"By its spelling, {renamed.inv_vocab[now]!r} would become the {role} token. "
                "Choose another spelling."
            )
    return renamed


def _readings(entry: str) -> list[tuple[str, str]]:
    """Each way to take it for OLD=NEW, since a token may hold that sign too."""
    signs = [place for place in range(1, len(entry) - 1) if entry[place] == "="]
    return [(entry[:place], entry[place + 1 :]) for place in signs]


def _obstacle(tokenizer: Tokenizer, old: str, new: str, earlier: Mapping[str, str]) -> str | None:
    token_id, context = tokenizer.token_id(old), tokenizer.context
    roles = [role for role, each in tokenizer.roles.named().items() if each == token_id]
    templates = [context.chat_template or "", *(context.named_templates or {}).values()]
    if old in earlier or new in earlier.values():
        return "one of the two is in another pair too. Give each once."
    if tokenizer.token_id(new) is not None:
        return "the vocabulary has that token already. Choose another spelling."
    if roles:
        return f"it is the {' and '.join(roles)} token. Choose one that is not in use."
    if token_id in (*tokenizer.prefix, *tokenizer.suffix):
        return "it is put around every text. Choose one that is not in use."
    if any(old in template for template in templates):
        return "the chat template writes it. Choose one that is not in use."
    if not _is_reserved(tokenizer, old):
        return "it stands for ordinary text. Choose a special or reserved token."
    return None


def _is_reserved(tokenizer: Tokenizer, token: str) -> bool:
    """Gemma's `<unused0>` and BERT's `[unused0]` are not marked as special."""
    if tokenizer.token_id(token) in tokenizer.special_ids:
        return True
    is_marked = token in tokenizer.all_markers() or _SAID_TO_BE_SPARE.search(token)
    return bool(is_marked and _BRACKETED.fullmatch(token))
