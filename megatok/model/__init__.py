"""What a vocabulary means for weights and logits. Needs torch."""

import lazy_loader

from megatok.errors import import_extra

import_extra("torch", extra="torch")

# The public names are in __init__.pyi. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
