"""How a tokenizer comes to be: options, flags, the table of types, and many ranks."""
