"""Motion spans against spelling their tokens out, and the cost of loading a large codebook."""

import random
import tempfile
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from benchmarks.timing import best_seconds
from megatok import build_tokenizer
from megatok.tokenizer import MotionTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODEBOOK_SIZE, SPAN_CODES, LARGE_CODEBOOK_SIZE = 512, 1000, 65536


def compare_spans(folder: Path) -> None:
    tok = MotionTokenizer(BASE, codebook_size=CODEBOOK_SIZE)
    tok.save_pretrained(folder)
    stock = AutoTokenizer.from_pretrained(folder)
    codes = random.Random(0).choices(range(CODEBOOK_SIZE), k=SPAN_CODES)
    array = np.array(codes)

    def spelled() -> list[int]:
        text = "".join([f"<motion_{code}>" for code in codes])
        return stock(f"<MOT_BEGIN>{text}<MOT_END>", add_special_tokens=False).input_ids

    assert spelled() == tok.encode_motion(codes) == tok.encode_motion(array)
    reference, from_list, from_array = best_seconds(
        spelled,
        lambda: tok.encode_motion(codes),
        lambda: tok.encode_motion(array),
        repeats=50,
        number=10,
    )
    print(f"encode_motion on {SPAN_CODES:,} codes, against spelling them for Hugging Face:")
    print(f"  from a list    {reference / from_list:5.0f} times as fast")
    print(f"  from an array  {reference / from_array:5.0f} times as fast")


def compare_loading(folder: Path) -> None:
    tok = MotionTokenizer(BASE, codebook_size=LARGE_CODEBOOK_SIZE)
    tok.save_pretrained(folder / "motion")
    tok.base.save_pretrained(folder / "base")

    def load(name: str) -> list[int]:
        return build_tokenizer({"tokenizer_model": folder / name}).tokenize("Wave <motion_7>")

    base, motion, stock_base, stock_motion = best_seconds(
        lambda: load("base"),
        lambda: load("motion"),
        lambda: AutoTokenizer.from_pretrained(folder / "base"),
        lambda: AutoTokenizer.from_pretrained(folder / "motion"),
        repeats=3,
    )
    print(f"Loading a saved folder with {LARGE_CODEBOOK_SIZE:,} codes, against its base alone:")
    print(f"  build_tokenizer  {motion / base:5.1f} times as long")
    print(f"  AutoTokenizer    {stock_motion / stock_base:5.1f} times as long")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        compare_spans(Path(folder, "spans"))
        compare_loading(Path(folder))


if __name__ == "__main__":
    main()
