"""From the inputs that a user names to blocks of records."""
