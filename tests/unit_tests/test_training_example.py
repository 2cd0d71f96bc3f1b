import math
import re
from pathlib import Path

import pytest

from tests.distributed import torchrun
from tests.vocabularies import tokenizer

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_tiny_gpt.py"


def test_the_example_goes_from_text_to_a_trained_gpt_on_two_ranks(tmp_path):
    done = torchrun(2, EXAMPLE, "--steps", 30, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    size = tokenizer("bytes").vocab_size
    first, last = map(float, re.findall(r"loss (\S+)", done.stdout))
    assert first == pytest.approx(math.log(size), abs=0.1)  # unmasked it would be ln 512
    assert last < first - 2
    assert "range(0, 256), range(256, 512)" in done.stdout
    assert "completion: 'The harbour was" in done.stdout
    assert f"without padding: ({size}, 64)" in done.stdout
