from .records.conversations import ConversationSamples as ConversationSamples
from .records.motion import MotionSamples as MotionSamples
from .records.preferences import PreferenceSamples as PreferenceSamples
from .records.pretokenized import PretokenizedSamples as PretokenizedSamples
from .rows.arrow_dataset import to_dataset as to_dataset
from .rows.sft_dataset import PackedSFTDataset as PackedSFTDataset
from .run.pipeline import preprocess as preprocess
from .store.reader import IndexedReader as IndexedReader
