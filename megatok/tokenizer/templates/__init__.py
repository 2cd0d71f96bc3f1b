"""Rendering a conversation, and finding the spans of it that are trained."""
