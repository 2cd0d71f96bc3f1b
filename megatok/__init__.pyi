from .builders.build import build_tokenizer as build_tokenizer
from .builders.config import TokenizerConfig as TokenizerConfig
from .builders.distributed import build_on_all_ranks as build_on_all_ranks
from .builders.distributed import check_agreement as check_agreement
from .builders.flags import add_tokenizer_args as add_tokenizer_args
from .builders.table import register_tokenizer as register_tokenizer
from .errors import MegatokError as MegatokError
from .tokenizer.base import Tokenizer as Tokenizer
