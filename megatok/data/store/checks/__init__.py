"""Whether finished datasets are whole, and suit a tokenizer and each other."""
