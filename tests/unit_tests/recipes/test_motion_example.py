import runpy
import sys
from pathlib import Path

from transformers import GPT2Config, GPT2LMHeadModel, set_seed

from tests.motion_models import BYTES
from tests.vocabularies import tokenizer

EXAMPLE = Path(__file__).parents[3] / "examples" / "motion_lora.py"


def test_the_example_recalls_its_signs_with_a_tiny_model(tmp_path, monkeypatch, capsys):
    set_seed(0)
    config = GPT2Config(vocab_size=BYTES, n_embd=64, n_layer=2, n_head=4, eos_token_id=256)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    tokenizer("bytes").save_pretrained(tmp_path / "base")
    arguments = ["--model", tmp_path / "base", "--steps", 200, "--output", tmp_path / "signer"]
    monkeypatch.setattr(sys, "argv", list(map(str, [EXAMPLE, *arguments])))
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "16 of 16 words are exactly right" in capsys.readouterr().out
