import os
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch

import megatok
from megatok import build_on_all_ranks, build_tokenizer, check_agreement
from megatok.builders.collectives import device_type, ranks_by_value
from megatok.errors import ConfigError, FileError, MegatokError, MismatchError, RunError
from tests.distributed import run_ranks
from tests.vocabularies import MISTRAL_MODEL, OPTIONS, tokenizer

TEXT = "The same ids on every rank: é猫!"
NULL = {"tokenizer_type": "NullTokenizer", "vocab_size": 1099, "megatron_compat": "legacy"}


def _outcome(function, *arguments):
    try:
        return function(*arguments)
    except MegatokError as error:
        return error


def _the_one_error(outcomes, kind):
    """The message that every rank must have raised."""
    assert [type(outcome) for outcome in outcomes] == [kind] * len(outcomes), outcomes
    (message,) = set(map(str, outcomes))
    return message


def _build_and_watch_files(rank, options, watched):
    opened = []
    sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
    args = Namespace(**options, tensor_model_parallel_size=2, padded_vocab_size=None)
    if rank:
        args.tokenizer_model = "/nowhere/tokenizer.model"
    tok = build_on_all_ranks(args)
    return tok.fingerprint, tok.tokenize(TEXT), args.padded_vocab_size, watched in opened


@pytest.mark.parametrize("world_size", [2, 4])
def test_ranks_without_the_files_get_the_readers_tokenizer(world_size):
    import sentencepiece

    ids = sentencepiece.SentencePieceProcessor(MISTRAL_MODEL).encode(TEXT)
    results = run_ranks(_build_and_watch_files, world_size, OPTIONS["mistral"], MISTRAL_MODEL)
    fingerprint = tokenizer("mistral").fingerprint
    assert results == [(fingerprint, ids, 32000, rank == 0) for rank in range(world_size)]


def _build_without_the_hub(rank, options, empty_folder):
    if rank:
        import huggingface_hub.constants as hub

        hub.HF_HUB_OFFLINE, hub.HF_HUB_CACHE = True, empty_folder
        assert isinstance(_outcome(build_tokenizer, options), FileError)
    tok = build_on_all_ranks(options)
    return tok.tokenize(TEXT), tok.chat_template, tok.context.megatron_compat


def test_a_rank_without_the_hub_gets_the_tokenizer_and_its_template(tmp_path):
    options = {**OPTIONS["gpt2-extra"], "chat_template": "{{ messages }}"}
    expected = (tokenizer("gpt2-extra").tokenize(TEXT), "{{ messages }}", "core")
    assert run_ranks(_build_without_the_hub, 2, options, str(tmp_path)) == [expected] * 2


def _build_with_own_options(rank, options):
    outcome = _outcome(build_on_all_ranks, options[rank])
    return outcome if isinstance(outcome, Exception) else outcome.layout.padded_size


def _build_on_ranks(*options):
    return run_ranks(_build_with_own_options, len(options), options)


def test_other_ranks_need_give_no_options():
    assert _build_on_ranks(NULL, {}) == [1152, 1152]


def _build_and_tokenize(rank, options, text):
    tok = build_on_all_ranks({} if rank else options)
    return tok.tokenize(text), tok.layout


def test_a_wrapper_travels_with_its_base():
    options = {"tokenizer_type": "MotionTokenizer", "base_tokenizer_type": "ByteLevelTokenizer"}
    options |= {"motion_codebook_size": 8}
    alone, text = build_tokenizer(options), "a<motion_7>"
    assert (
        run_ranks(_build_and_tokenize, 2, options, text)
        == [(alone.tokenize(text), alone.layout)] * 2
    )


@pytest.mark.parametrize("world_size", [2, 4])
def test_the_readers_error_reaches_every_rank(world_size, tmp_path):
    damaged = tmp_path / "tokenizer.model"
    damaged.write_bytes(Path(MISTRAL_MODEL).read_bytes()[:1000])
    options = {**OPTIONS["mistral"], "tokenizer_model": str(damaged)}
    message = _the_one_error(_build_on_ranks(*[options] * world_size), FileError)
    assert message.startswith(f"Failed on rank 0: Cannot load {damaged}")


def _build_with_a_bug(rank):
    megatok.register_tokenizer("Buggy", lambda config: 1 / 0)
    return _outcome(build_on_all_ranks, {"tokenizer_type": "Buggy"})


def test_an_error_that_is_not_ours_reaches_every_rank():
    assert "ZeroDivisionError" in _the_one_error(run_ranks(_build_with_a_bug, 2), RunError)


def _build_while_the_reader_dies(rank, folder):
    megatok.register_tokenizer("Fatal", lambda config: os._exit(0))
    outcome = _outcome(build_on_all_ranks, {"tokenizer_type": "Fatal"})
    (folder / "outcome").write_text(repr(outcome))
    os._exit(3)


def test_a_reader_that_dies_is_noticed_before_the_groups_timeout(tmp_path):
    with pytest.raises(AssertionError, match="Rank 1 exited with 3"):
        run_ranks(_build_while_the_reader_dies, 2, tmp_path)
    assert (tmp_path / "outcome").read_text().startswith("RunError(")


def test_one_ranks_bad_option_reaches_every_rank():
    outcomes = _build_on_ranks(NULL, NULL, {**NULL, "padded_vocab_size": 1000}, NULL)
    assert "rank 2: padded_vocab_size is 1000" in _the_one_error(outcomes, ConfigError)


def test_a_rank_that_asks_for_another_tokenizer_is_not_overruled_in_silence():
    outcomes = _build_on_ranks(NULL, NULL, NULL, {**NULL, "vocab_size": 1100})
    message = _the_one_error(outcomes, MismatchError)
    assert "vocab_size: 1099 on ranks 0-2; 1100 on rank 3" in message


def test_ranks_that_pad_differently_are_named():
    outcomes = _build_on_ranks(NULL, {**NULL, "tensor_model_parallel_size": 2})
    message = _the_one_error(outcomes, MismatchError)
    assert "padded size: 1152 on rank 0; 1280 on rank 1" in message
    assert "fingerprint" not in message


def _check_own_tokenizer(rank, options):
    return _outcome(check_agreement, build_tokenizer(options[rank]))


def _wordpiece(path, words):
    path.write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))
    return {"tokenizer_type": "BertWordPieceCase", "vocab_file": str(path)}


def test_two_swapped_ids_are_found_and_a_moved_copy_agrees(tmp_path):
    words = [f"w{number}" for number in range(3000)]
    same, moved = _wordpiece(tmp_path / "a.txt", words), _wordpiece(tmp_path / "b.txt", words)
    assert run_ranks(_check_own_tokenizer, 2, [same, moved]) == [None, None]

    words[1500], words[1501] = words[1501], words[1500]
    swapped = _wordpiece(tmp_path / "c.txt", words)
    outcomes = run_ranks(_check_own_tokenizer, 4, [same, moved, swapped, same])
    message = _the_one_error(outcomes, MismatchError)
    assert "ids 1024 to 2047 (ranks 0-1, 3 against rank 2)" in message
    assert "vocab_size" not in message


def test_the_same_vocabulary_under_other_rules_says_which():
    outcomes = run_ranks(_check_own_tokenizer, 2, [OPTIONS["mistral"], OPTIONS["mistral-llama2"]])
    message = _the_one_error(outcomes, MismatchError)
    assert "ids around a text: [[], []] on rank 0; [[1], []] on rank 1" in message
    assert "the first that differs" not in message


def _build_in_pairs(rank):
    groups = [torch.distributed.new_group(pair) for pair in ([0, 1], [2, 3])]
    own, other = groups[rank // 2], groups[1 - rank // 2]
    options = {} if rank % 2 else {**NULL, "vocab_size": 100 * (rank + 1)}
    tok = build_on_all_ranks(options, own)
    failure = _outcome(build_on_all_ranks, {"tokenizer_type": "Unknown"}, own)
    return tok.vocab_size, str(failure)[:16], str(_outcome(check_agreement, tok, other))[:17]


def test_each_subgroup_has_its_own_reader():
    assert run_ranks(_build_in_pairs, 4) == [
        (101, "Failed on rank 0", "Rank 0 is not in "),
        (101, "Failed on rank 0", "Rank 1 is not in "),
        (301, "Failed on rank 2", "Rank 2 is not in "),
        (301, "Failed on rank 2", "Rank 3 is not in "),
    ]


def test_a_lone_process_needs_no_group_but_one_with_peers_does(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    tok = build_on_all_ranks(NULL)
    assert tok.vocab_size == 1100
    check_agreement(tok)
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(ConfigError, match="init_process_group"):
        check_agreement(tok)


@pytest.mark.parametrize(
    ("backend", "device"), [("nccl", "cuda"), ("gloo", "cpu"), ("cuda:nccl,cpu:gloo", "cpu")]
)
def test_messages_lie_on_a_device_that_the_backend_serves(backend, device):
    config = torch.distributed.distributed_c10d.BackendConfig(backend)
    assert device_type(str(config)) == device


def test_thousands_of_ranks_are_named_in_a_line():
    names = ranks_by_value({rank: rank % 2 for rank in range(4096)})
    assert names[1] == "ranks 1, 3, 5, 7, 9, 11, 13, 15, ... (2048 in all)"
