import json
import pkgutil

import pytest

from megatok.errors import ConfigError
from tests.vocabularies import tokenizer


def load_as_megatron_does(folder, path, **options):
    metadata_path = folder / "tokenizer_metadata.json"
    config = json.loads(metadata_path.read_text()) | {"metadata_path": str(metadata_path)}
    named = pkgutil.resolve_name(f"{config['class_path']}:{config['class_name']}")
    defaults = {"additional_special_tokens": [], "use_fast": True, "include_special_tokens": True}
    return named(path=str(path), config=config, **(defaults | options))


def test_the_metadata_file_names_a_class_that_restores_the_folder(tmp_path):
    tokenizer("mistral-llama2").save_pretrained(tmp_path)
    restored = load_as_megatron_does(tmp_path, tmp_path, an_option_of_a_later_megatron=1)
    assert restored.fingerprint == tokenizer("mistral-llama2").fingerprint


def test_a_flag_that_cannot_change_a_saved_tokenizer_is_warned_about(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("megatok.builders.build.logger.warning", lambda *a: warnings.append(a))
    tokenizer("bytes").save_pretrained(tmp_path)
    load_as_megatron_does(tmp_path, tmp_path)
    assert not warnings
    load_as_megatron_does(tmp_path, tmp_path, additional_special_tokens=["<new>"])
    assert "special_tokens" in str(warnings)


def test_megatrons_default_to_leave_out_bos_does_not_change_a_saved_tokenizer(tmp_path, caplog):
    tokenizer("mistral-llama2").save_pretrained(tmp_path)
    assert load_as_megatron_does(tmp_path, tmp_path, include_special_tokens=False).prefix == (1,)
    assert "keeps the ids" in caplog.text


def test_a_model_that_is_not_the_folder_is_refused(tmp_path):
    tokenizer("bytes").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="that folder as --tokenizer-model"):
        load_as_megatron_does(tmp_path, "GPT2BPETokenizer")
