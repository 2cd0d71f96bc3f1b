"""For each kind of model: whether an engine can run it, and what it must be spared."""
