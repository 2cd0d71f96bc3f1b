"""Text and ids: the codec, and what it is made of."""
