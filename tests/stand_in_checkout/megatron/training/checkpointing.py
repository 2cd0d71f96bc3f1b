"""As in 0.16, without save_tokenizer_assets. Jobs on the stand-in get no further than the data."""

load_args_from_checkpoint = load_checkpoint = save_checkpoint = NotImplemented
