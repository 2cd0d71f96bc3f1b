from .characters import train_characters as train_characters
from .comparing import compare as compare
from .counting import count_words as count_words
from .extending import extend as extend
from .pruning import prune as prune
from .training import train_bpe as train_bpe
