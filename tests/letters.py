"""A tokenizer object that shows nothing but its methods. A stored pickle names this class."""


class Letters:
    eos_token_id = 3

    def encode(self, text):
        return ["abc".index(letter) for letter in text]

    def decode(self, ids):
        return "".join("abc."[each] for each in ids)

    def __len__(self):
        return 4
