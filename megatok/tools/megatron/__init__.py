"""Running inside Megatron-LM."""
