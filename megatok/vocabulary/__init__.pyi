from .characters import train_characters as train_characters
from .pruning import prune as prune
