"""What a trainer takes: the rows that stored samples are packed into."""
