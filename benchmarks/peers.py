"""megatok and the tools that it is measured against, each as one call.

Each takes a folder that holds a saved tokenizer, the input files, and an empty folder for output.
"""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

WORKERS = 2


def megatok_folder(tokenizer: str, inputs: list[str], output: str, **options: Any) -> None:
    _megatok(tokenizer, inputs, output_dir=output, **options)


def megatok_file(tokenizer: str, inputs: list[str], output: str, **options: Any) -> None:
    _megatok(tokenizer, inputs, output_prefix=f"{output}/o", **options)


def _megatok(tokenizer: str, inputs: list[str], **options: Any) -> None:
    from megatok.data import preprocess

    options = {"append_eod": True, "workers": WORKERS, **options}
    preprocess(inputs, tokenizer=_built(tokenizer), **options)


@cache
def _built(tokenizer: str) -> Any:
    import megatok

    return megatok.build_tokenizer({"tokenizer_model": tokenizer})


def megatok_merge(tokenizer: str, inputs: list[str], output: str) -> None:
    from megatok.data.store.merge import merge

    merge(inputs, f"{output}/o", allow_repeats=True)


def datatrove(tokenizer: str, inputs: list[str], output: str) -> None:
    """One task, whose tokenizer spreads each batch over the cores. The files share a folder."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import MegatronDocumentTokenizer

    listing = Path(output, "inputs.txt")
    listing.write_text("".join(f"{Path(each).name}\n" for each in inputs))
    end = json.loads(Path(tokenizer, "tokenizer_config.json").read_text())["eos_token"]
    steps = [
        JsonlReader(str(Path(inputs[0]).parent), paths_file=os.fspath(listing)),
        MegatronDocumentTokenizer(
            output, tokenizer_name_or_path=f"{tokenizer}/tokenizer.json", eos_token=end
        ),
    ]
    LocalPipelineExecutor(steps, logging_dir=f"{output}/logs").run()
