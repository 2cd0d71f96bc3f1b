"""As in 0.16, without save_tokenizer_assets."""
