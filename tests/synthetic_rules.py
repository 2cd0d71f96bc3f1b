"""Each synthetic task's rule, stated slowly: from one sample's input tokens to its labels."""

NULL = "<null>"
MARKERS = {"<bos>", "<eos>", NULL}


def value(token):
    return int(token[1:])


def follower(key, tokens):
    """The token after the last occurrence of the run `key` that has a token after it."""
    for start in reversed(range(len(tokens) - len(key))):
        if tokens[start : start + len(key)] == key:
            return tokens[start + len(key)]
    return NULL


def var_copy(tokens, num_vocab):
    assert (tokens[0], tokens[-1]) == ("<bos>", "<eos>")
    body, labels = tokens[1:-1], []
    for i in range(len(body)):
        numbers = [value(token) for token in body[: i + 1] if token[0] == "#"]
        labels.append(body[i - numbers[-1]] if numbers and numbers[-1] <= i else NULL)
    return ["<bos>", *labels, "<eos>"]


def spelled(tokens):
    """The number that the bits among `tokens` make."""
    return int("0" + "".join(token[1] for token in tokens if token[0] == "#"), 2)


def decode_recall(tokens, num_vocab):
    seen = (tokens[: i + 1] for i in range(len(tokens)))
    return [follower([f"V{spelled(each) % num_vocab}"], each) for each in seen]


def decode_recall_last(tokens, num_vocab):
    words = [token for token in tokens if token[0] == "V"]
    assert tokens[: len(words)] == words
    assert 2 ** (len(tokens) - len(words)) == num_vocab
    return [NULL] * (len(tokens) - 1) + [follower([f"V{spelled(tokens)}"], words)]


def assoc_recall(tokens, num_vocab):
    return [follower([tokens[i]], tokens[: i + 1]) for i in range(len(tokens))]


def assoc_recall_mk(tokens, num_vocab):
    return [NULL] + [
        follower(tokens[i - 1 : i + 1], tokens[: i + 1]) for i in range(1, len(tokens))
    ]


def addition(tokens, num_vocab):
    n = (len(tokens) + 1) // 3 - 1
    first, second = tokens[:n], tokens[n + 1 : 2 * n + 1]
    total = sum(int("".join(token[1] for token in number)) for number in (first, second))
    answer = [f"#{digit}" for digit in str(total % 10**n).zfill(n)]
    filling = [NULL] * (len(tokens) - 3 * n - 2)
    assert tokens == [*first, "V0", *second, "V1", *answer, *filling]
    return [NULL] * (2 * n + 1) + answer + [NULL, *filling]


RULES = {
    "var-copy": var_copy,
    "var-copy-rep": var_copy,
    "decode-recall": decode_recall,
    "decode-recall-last": decode_recall_last,
    "assoc-recall": assoc_recall,
    "assoc-recall-mk": assoc_recall_mk,
    "addition": addition,
}


def mask_of(labels):
    return [int(label not in MARKERS) for label in labels]
