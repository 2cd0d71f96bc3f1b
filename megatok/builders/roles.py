"""`--eod-token`, `--bos-token`, `--eos-token` and `--pad-token`, for every type."""

import difflib
import logging

from megatok.builders.config import ROLE_OPTIONS, TokenizerConfig
from megatok.errors import ConfigError
from megatok.tokenizer.added_tokens import with_added_tokens
from megatok.tokenizer.base import Tokenizer

logger = logging.getLogger("megatok")

_MARKERS_SHOWN = 5


def choose_roles(tokenizer: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    """`tokenizer` with the roles that `config` names. Each must name one of its tokens."""
    for role, token in _named(config).items():
        if tokenizer.token_id(token) is None:
            markers = tokenizer.all_markers()
            close = difflib.get_close_matches(token, markers, n=_MARKERS_SHOWN, cutoff=0)
            hint = f", such as {', '.join(map(repr, close))}" if close else ""
            raise ConfigError(
                f"--{role}-token {token!r:.60} is no token of this vocabulary. Name one that "
                f"is{hint}, or add it with --add-special-tokens."
            )
    return choose_known_roles(tokenizer, config)


def choose_known_roles(tokenizer: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    """The same for a base, which a wrapper or `--add-special-tokens` may yet give more tokens."""
    named, current = _named(config), tokenizer.roles.named()
    # Whatever ends documents must also stop generation, unless there is a token for each.
    for role, other in (("eod", "eos"), ("eos", "eod")):
        if other in named and role not in current:
            named.setdefault(role, named[other])
    ids = {role: tokenizer.token_id(token) for role, token in named.items()}
    changes = {role: named[role] for role in named if ids[role] not in (None, current.get(role))}
    if not changes:
        return tokenizer
    for token in sorted(set(changes.values()) - tokenizer.all_markers().keys()):
        if not config.rank:
            logger.warning("%.60r is no special token, so ordinary text may get its id too.", token)
    return with_added_tokens(tokenizer, roles=changes)


def _named(config: TokenizerConfig) -> dict[str, str]:
    tokens = {role: getattr(config, option) for role, option in ROLE_OPTIONS.items()}
    return {role: token for role, token in tokens.items() if token is not None}
