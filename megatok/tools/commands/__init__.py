"""The subcommands. Each is a module with `add_arguments` and `run`."""
