from megatron.training import initialize  # noqa: F401
