def build_tokenizer(args, **kwargs):
    raise AssertionError("Megatron's own tokenizer was built.")
