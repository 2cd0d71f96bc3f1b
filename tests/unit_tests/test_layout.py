"""What import-linter cannot hold the package to."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import megatok


def test_every_folder_can_be_read_at_a_glance():
    paths = Path(megatok.__file__).parent.rglob("*.py")
    modules = Counter(path.parent for path in paths if path.name != "__init__.py")
    assert {folder.name: count for folder, count in modules.items() if count > 18} == {}


def test_importing_loads_no_backend():
    code = """
import sys, megatok, megatok.tokenizer
from megatok.data import IndexedReader, preprocess
megatok.build_tokenizer({"tokenizer_type": "ByteLevelTokenizer"})
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    backends = {"torch", "transformers", "tokenizers", "tiktoken", "sentencepiece", "gigatoken"}
    assert not backends.intersection(loaded)


def test_the_quick_tier_lists_files_that_exist():
    root = Path(__file__).parents[2]
    names = (root / "tests" / "quick.txt").read_text().splitlines()
    assert names and [name for name in names if not (root / name).is_file()] == []
