"""Places: how a path or a URL is named, opened, listed and written."""
