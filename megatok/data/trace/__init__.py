"""Which documents a Megatron job's samples held, from what the job left in its index cache."""
