"""One `tokenize` call on a sentence, against the bare library.

python -m benchmarks.single_call
"""

from functools import partial

import sentencepiece
import tiktoken
from transformers import AutoTokenizer

from benchmarks.timing import best_seconds
from megatok.tokenizer.tiktoken import PATTERNS
from tests.vocabularies import BERT, GPT2, MISTRAL_MODEL, tokenizer

SENTENCE = "The night train leaves at ten and reaches the coast at six, if the line is clear."


def main() -> None:
    ranks = {token: n for token, n in tokenizer("tekken").vocab.items() if isinstance(token, bytes)}
    tekken = tiktoken.Encoding("", pat_str=PATTERNS["v2"], mergeable_ranks=ranks, special_tokens={})
    gpt2, bert = (AutoTokenizer.from_pretrained(name).backend_tokenizer for name in (GPT2, BERT))
    mistral = sentencepiece.SentencePieceProcessor(MISTRAL_MODEL)
    bare = {
        "gpt2": lambda text: gpt2.encode(text).ids,
        "bert": lambda text: bert.encode(text).ids,
        "tekken": tekken.encode_ordinary,
        "mistral": mistral.encode,
        "mistral-llama2": partial(mistral.encode, add_bos=True),
        "mistral-specials": mistral.encode,
    }
    print("| tokenizer | microseconds | time / the library's |")
    for name, encode in bare.items():
        calls = [partial(function, SENTENCE) for function in (tokenizer(name).tokenize, encode)]
        assert calls[0]() == calls[1]()
        ours, theirs = best_seconds(*calls, repeats=15, number=1000)
        print(f"| {name} | {ours * 1e6:.1f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
