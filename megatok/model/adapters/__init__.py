"""Trained rows beside PEFT: switched with an adapter, and saved and loaded with it."""
