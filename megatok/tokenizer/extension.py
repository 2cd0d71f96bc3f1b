"""What `megatok extend` added to a vocabulary, for whoever gives the new tokens their rows."""

from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.huggingface import HuggingFaceTokenizer

CONFIG_KEY = "megatok_extensions"
"""In tokenizer_config.json: the first id and the end of each extension, oldest first."""


def extensions(tokenizer: Tokenizer) -> list[range]:
    """The ids that each extension has added, oldest first."""
    plain = _below_added_tokens(tokenizer)
    noted = plain.config.get(CONFIG_KEY, []) if isinstance(plain, HuggingFaceTokenizer) else []
    return [range(start, stop) for start, stop in noted]


def extended_ids(tokenizer: Tokenizer) -> range:
    """The ids that the last extension has added. Empty if there was none."""
    return [range(0), *extensions(tokenizer)][-1]


def old_pieces(tokenizer: Tokenizer, known: int) -> dict[int, list[int]]:
    """For each id from `known` on that an extension has learned, the lower ids that spell it."""
    plain = _below_added_tokens(tokenizer)
    if not isinstance(plain, HuggingFaceTokenizer) or extended_ids(plain).stop <= known:
        return {}
    ids = plain.vocab
    parts = {
        ids[left + right]: [left, right]
        for left, right in plain.parsed_definition()["model"]["merges"]
    }
    pieces: dict[int, list[int]] = {}
    for token_id in (each for added in extensions(plain) for each in added):
        token = plain.inv_vocab[token_id]
        if token_id >= known and token not in plain.markers:
            # What no merge makes is a character, for which SentencePiece fell back to bytes.
            names = parts.get(token_id) or [f"<0x{byte:02X}>" for byte in token.encode()]
            pieces[token_id] = [old for name in names for old in pieces.get(ids[name], [ids[name]])]
    return pieces


def _below_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    while isinstance(tokenizer, ExtendedTokenizer):
        tokenizer = tokenizer.base
    return tokenizer
