"""The tools that megatok is measured against, each as a process of its own.

python -m benchmarks.peers TOOL VOCABULARY OUTPUT_FOLDER INPUT...
"""

import sys
from pathlib import Path
from typing import Any

WORKERS = 2


def ceiling(vocabulary: str, output: str, inputs: list[str]) -> tuple[Any, Any]:
    """gigatoken's own reader and encoder, with nothing checked and nothing written."""
    import gigatoken

    if vocabulary.endswith(".tiktoken"):
        engine = gigatoken.Tokenizer.from_tiktoken(vocabulary, "nemotron")
    elif vocabulary.endswith(".model"):
        engine = gigatoken.Tokenizer.from_sentencepiece(vocabulary)
    else:
        engine = gigatoken.Tokenizer(vocabulary)
    return engine, engine.encode_files(gigatoken.JsonlFileSource(inputs, field="text"))


def megatron(vocabulary: str, output: str, inputs: list[str]) -> None:
    """The steps of Megatron's preprocess_data_fast.py: the ceiling, then its dataset builder."""
    import numpy as np
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    engine, documents = ceiling(vocabulary, output, inputs)
    builder = IndexedDatasetBuilder(f"{output}/m.bin", DType.optimal_dtype(engine.vocab_size))
    ids, ends = documents.layout.content.data, documents.layout.offsets.data
    for document in np.split(ids, ends[1:-1]):
        builder.add_document(np.append(document, engine.vocab_size - 1), [len(document) + 1])
    builder.finalize(f"{output}/m.idx")


def datatrove(vocabulary: str, output: str, inputs: list[str]) -> None:
    """One task, whose tokenizer spreads each batch over the cores."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import MegatronDocumentTokenizer

    (path,) = map(Path, inputs)
    steps = [
        JsonlReader(str(path.parent), glob_pattern=path.name),
        MegatronDocumentTokenizer(
            output, tokenizer_name_or_path=vocabulary, eos_token="<|endoftext|>"
        ),
    ]
    LocalPipelineExecutor(steps, logging_dir=f"{output}/logs").run()


if __name__ == "__main__":
    tool, vocabulary, output, *inputs = sys.argv[1:]
    {"ceiling": ceiling, "megatron": megatron, "datatrove": datatrove}[tool](
        vocabulary, output, inputs
    )
