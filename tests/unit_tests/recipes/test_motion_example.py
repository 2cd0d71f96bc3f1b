import runpy
import sys
from pathlib import Path

from transformers import GPT2Config, GPT2LMHeadModel, set_seed

from tests.motion_models import BYTES
from tests.vocabularies import tokenizer

EXAMPLE = Path(__file__).parents[3] / "examples" / "motion_lora.py"


def test_the_example_recalls_its_clips_after_an_interruption(tmp_path, monkeypatch, capsys):
    set_seed(0)
    config = GPT2Config(
        vocab_size=BYTES, n_embd=64, n_layer=2, n_head=4, eos_token_id=256, bos_token_id=None
    )
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    tokenizer("bytes").save_pretrained(tmp_path / "base")
    arguments = ["--model", tmp_path / "base", "--steps", 200, "--output", tmp_path / "signer"]
    monkeypatch.setattr(sys, "argv", list(map(str, [EXAMPLE, *arguments])))
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Interrupted at step 101" in printed
    assert "32 of 32 captions give exactly the right codes" in printed
