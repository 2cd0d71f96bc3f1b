"""BERT's tokenization as a `tokenizer.json`, in the original's form and in Hugging Face's."""

from collections.abc import Mapping

from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.tokenizer_json import Definition, replacing

ROLE_TOKENS = {role: f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
_IDEOGRAPHS = (
    r"\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}"
    r"\x{20000}-\x{2A6DF}\x{2A700}-\x{2CEAF}\x{2F800}-\x{2FA1F}"
)
_FINAL_SIGMA = (
    r"[\p{Cased}&&\P{Case_Ignorable}]\p{Case_Ignorable}*\KΣ(?!\p{Case_Ignorable}*+\p{Cased})"
)


def define(vocab: Mapping[str, int], *, lower_case: bool, original: bool) -> Definition:
    model = {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 200 if original else 100,
        "vocab": dict(vocab),
    }
    return tokenizer_json.define(
        model,
        specials={name: vocab[name] for name in ROLE_TOKENS.values()},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
        **(original_stages if original else standard_stages)(lower_case=lower_case),
    )


def standard_stages(*, lower_case: bool) -> dict[str, Definition]:
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": None,
        "lowercase": lower_case,
    }
    return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}


def original_stages(*, lower_case: bool) -> dict[str, Definition]:
    """The rules of the Python code in legacy Megatron.

    The standard stages differ from it: they drop private-use characters, have no final sigma,
    miss some ideographs, and know only the punctuation and accents of an old Unicode.
    """
    steps = [replacing(r"[\x{FFFD}\p{Cc}\p{Cf}&&[^\t\n\r]]", "")]
    if lower_case:
        steps += [
            replacing(_FINAL_SIGMA, "ς"),
            {"type": "Lowercase"},
            {"type": "NFD"},
            replacing(r"\p{Mn}", ""),
        ]
    splits = [
        {"type": "WhitespaceSplit"},
        tokenizer_json.split_on(rf"[\p{{P}}$+<=>^`|~{_IDEOGRAPHS}]"),
    ]
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
    }
