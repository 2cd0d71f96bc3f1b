"""The datasets and loaders that Megatron builds for a job."""
