"""Text to training data, and reading that data back."""

from typing import TYPE_CHECKING

from megatok.lazy import lazy_exports

if TYPE_CHECKING:
    from megatok.data.records.conversations import ConversationSamples
    from megatok.data.records.motion import MotionSamples
    from megatok.data.rows.sft_dataset import PackedSFTDataset
    from megatok.data.run.pipeline import preprocess
    from megatok.data.store.reader import IndexedReader

__all__ = [
    "ConversationSamples",
    "IndexedReader",
    "MotionSamples",
    "PackedSFTDataset",
    "preprocess",
]

__getattr__ = lazy_exports(
    __name__,
    **{
        "run.pipeline": ["preprocess"],
        "samples.conversations": ["ConversationSamples"],
        "samples.motion": ["MotionSamples"],
        "samples.sft_dataset": ["PackedSFTDataset"],
        "store.reader": ["IndexedReader"],
    },
)
