"""Where the work runs. An executor has no say in what it gives, or in what order."""
