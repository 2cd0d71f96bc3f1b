"""What a record means: conversations and motion, as ids with a loss mask."""
