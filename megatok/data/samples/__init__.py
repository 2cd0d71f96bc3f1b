"""Records that become ids with a loss mask, and the rows that a model trains on."""
