"""Text to training data, and reading that data back."""

from typing import TYPE_CHECKING

from megatok.lazy import lazy_exports

if TYPE_CHECKING:
    from megatok.data.conversations import ConversationSamples
    from megatok.data.indexed import IndexedReader
    from megatok.data.motion import MotionSamples
    from megatok.data.pipeline import preprocess
    from megatok.data.sft_dataset import PackedSFTDataset

__all__ = [
    "ConversationSamples",
    "IndexedReader",
    "MotionSamples",
    "PackedSFTDataset",
    "preprocess",
]

__getattr__ = lazy_exports(
    __name__,
    conversations=["ConversationSamples"],
    indexed=["IndexedReader"],
    motion=["MotionSamples"],
    pipeline=["preprocess"],
    sft_dataset=["PackedSFTDataset"],
)
