"""One id for each character."""

import lazy_loader

# Stored pickles name the class in this module.
__getattr__, _, _ = lazy_loader.attach(__name__, submod_attrs={"tokenizer": ["CharacterTokenizer"]})
