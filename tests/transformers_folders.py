"""Tiny tokenizer folders, as other people publish them."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megatok.tokenizer.formats.tokenizer_json import spell_bytes


def write_byte_level_folder(folder, *, tokenizer_class):
    """By its file, every byte is its own id. GPT-2's rules would join the digits of `20`."""
    vocab = {spell_bytes(bytes([byte])): byte for byte in range(256)} | {"20": 256}
    library = Tokenizer(models.BPE(vocab, [("2", "0")]))
    library.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    )
    library.decoder = decoders.ByteLevel()
    library.add_special_tokens(["</s>"])
    library.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": tokenizer_class, "add_bos_token": False}
    config |= dict.fromkeys(("bos_token", "eos_token", "unk_token"), "</s>")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
