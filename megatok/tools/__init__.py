"""The `megatok` command, and the hooks into Megatron-LM."""
