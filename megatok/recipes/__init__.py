"""The entry points of the research scripts that megatok replaces: `motion` and `synthetic`."""
