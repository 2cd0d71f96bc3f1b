"""The laws of `megatok.Tokenizer`. A type's tests subclass `Contract` and give it `tok`."""

import itertools
import json
import multiprocessing
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatok import MegatokError, build_tokenizer

ANY_TEXT = st.lists(
    st.text(max_size=8)
    | st.sampled_from([" ", "  ", "\n", "\r\n", "word", " Мир", "猫", "🦊", "12", "</s>", "<pad>"]),
    max_size=8,
).map("".join)
ROLES = ("eod", "bos", "eos", "unk", "cls", "sep", "mask")


def _tokenize_into(queue, tok, text):
    queue.put((tok.tokenize(text), tok.fingerprint))


class Contract:
    sample = "Hello, wide world! 12 猫"
    texts = ANY_TEXT

    @given(data=st.data())
    def test_every_route_gives_the_same_fresh_ids(self, tok, data):
        texts = data.draw(st.lists(self.texts, max_size=3))
        rows = [tok.tokenize(text) for text in texts]
        assert tok.tokenize_batch(texts) == rows
        for text, row in zip(texts, rows, strict=True):
            assert type(row) is list
            assert all(type(each) is int and 0 <= each < tok.vocab_size for each in row)
            assert tok.encode_spans(text).ids == tok.tokenize(text, bos=False, eos=False)
            assert tok.tokenize(text) is not row

    def test_bos_and_eos_are_added_once_or_left_out(self, tok):
        bare = tok.tokenize(self.sample, bos=False, eos=False)
        assert not tok.special_ids.difference([tok.unk]) & {bare[0], bare[-1]}
        if tok.bos is not None:
            assert tok.tokenize(self.sample, bos=True, eos=False) == [tok.bos, *bare]
        if tok.eos is not None:
            assert tok.tokenize(self.sample, bos=False, eos=True) == [*bare, tok.eos]

    def test_what_is_not_text_is_refused(self, tok):
        for value in (None, 7, b"bytes"):
            with pytest.raises(MegatokError):
                tok.tokenize(value)

    def test_detokenize_takes_arrays_and_ignores_padding_ids(self, tok):
        ids = tok.tokenize(self.sample)
        text = tok.detokenize(ids)
        assert text
        assert tok.detokenize(np.array(ids)) == text
        assert tok.detokenize([*tok.layout.padding[:1], *ids, *tok.layout.padding[-1:]]) == text
        for unknown in (-100, tok.layout.padded_size):
            with pytest.raises(MegatokError, match=str(unknown)):
                tok.detokenize([*ids, unknown])

    def test_special_ids_can_be_skipped(self, tok):
        ids = [each for each in tok.tokenize(self.sample) if each not in tok.special_ids]
        mixed = [*sorted(tok.special_ids)[:3], *ids, *sorted(tok.special_ids)[-3:]]
        assert tok.detokenize(mixed, skip_special_tokens=True) == tok.detokenize(ids)

    @given(data=st.data())
    def test_streamed_pieces_join_to_the_whole(self, tok, data):
        prompt = tok.tokenize(data.draw(self.texts))
        ids = data.draw(st.lists(st.integers(0, tok.layout.padded_size - 1), max_size=12))
        ids += tok.tokenize(data.draw(self.texts))
        stream = tok.stream(prompt)
        streamed = "".join(map(stream.step, ids)) + stream.flush()
        assert tok.detokenize(prompt) + streamed == tok.detokenize(prompt + ids)

    @given(data=st.data())
    def test_offsets_are_ordered_and_within_the_text(self, tok, data):
        text = data.draw(self.texts)
        generated = data.draw(st.lists(st.integers(0, tok.vocab_size - 1), max_size=12))
        for ids, shown in ((tok.tokenize(text), text), (generated, tok.detokenize(generated))):
            offsets = tok.offsets(ids, shown)
            assert len(offsets) == len(ids)
            assert offsets == sorted(offsets)
            assert all(0 <= offset <= len(shown) for offset in offsets)

    @pytest.fixture
    def busy(self, tok):
        """`tok`, after it has decoded enough ids to take long rows with numpy."""
        tok.detokenize(np.resize(tok.tokenize(self.sample), tok.vocab_size + 100))
        return tok

    @settings(max_examples=15)
    @given(data=st.data(), skip=st.booleans())
    @pytest.mark.usefixtures("busy")
    def test_a_long_row_decodes_as_it_does_one_id_at_a_time(self, tok, data, skip):
        any_id = st.sampled_from([tok.pad, *sorted(tok.special_ids)[:3]]) | st.integers(
            0, tok.layout.padded_size - 1
        )
        ids = data.draw(st.lists(any_id, min_size=1, max_size=6)) * 40
        stream = tok.stream(skip_special_tokens=skip)
        expected = "".join(map(stream.step, ids)) + stream.flush()
        for row in (ids, np.array(ids, np.int32)):
            assert tok.detokenize(row, skip_special_tokens=skip) == expected

    @pytest.mark.usefixtures("busy")
    def test_a_long_row_with_what_is_no_id_is_refused(self, tok):
        ids = tok.tokenize(self.sample) * 40
        for stranger in (-100, tok.layout.padded_size, 2**70, 1.0, None, "1", [1]):
            with pytest.raises(MegatokError):
                tok.detokenize([*ids, stranger])
        for array in (np.array(ids, float), np.array([ids, ids]).T):
            with pytest.raises(MegatokError):
                tok.detokenize(array)

    @settings(max_examples=10)
    @given(data=st.data())
    @pytest.mark.usefixtures("busy")
    def test_a_long_texts_offsets_are_its_librarys_even_if_its_ids_are_cut_short(self, tok, data):
        text = " ".join([data.draw(self.texts), self.sample] * 12)
        ids, spans = tok.encode_spans(text)
        starts = list(itertools.accumulate((start for start, _ in spans), max))
        around = [0] * len(tok.prefix), [len(text)] * len(tok.suffix)
        assert tok.offsets(tok.tokenize(text), text) == [*around[0], *starts, *around[1]]
        kept = data.draw(st.integers(1, len(ids)))
        assert tok.offsets([*tok.prefix, *ids[:kept]], text) == [*around[0], *starts[:kept]]

    def test_vocab_and_inv_vocab_are_inverses(self, tok):
        assert {each: token for token, each in tok.vocab.items()} == tok.inv_vocab
        assert len(tok.vocab) == len(tok.inv_vocab)
        assert max(tok.inv_vocab) + 1 == tok.vocab_size

    def test_special_ids_never_raise(self, tok):
        for role in ROLES:
            assert getattr(tok, role) is None or getattr(tok, role) in tok.inv_vocab
        assert tok.pad == -1 or tok.pad in tok.inv_vocab
        assert all(each in tok.inv_vocab for each in tok.additional_special_tokens_ids)

    def test_named_ranges_tile_the_padded_vocabulary(self, tok):
        layout = tok.layout
        ranges = [*layout.text, *layout.special, *layout.motion, layout.padding]
        assert sorted(each for ids in ranges for each in ids) == list(range(layout.padded_size))

    def test_a_saved_folder_restores_it_whole(self, tok, tmp_path):
        tok.save_pretrained(tmp_path / "saved")
        moved = (tmp_path / "saved").rename(tmp_path / "moved")
        restored = build_tokenizer({"tokenizer_model": moved, "tensor_model_parallel_size": 4})
        assert type(restored) is type(tok)
        assert restored.fingerprint == tok.fingerprint
        assert restored.layout.padded_size == -(-tok.vocab_size // 512) * 512
        assert restored.tokenize(self.sample) == tok.tokenize(self.sample)
        assert restored.chat_template == tok.chat_template
        assert tok.fingerprint in json.dumps(restored.unique_identifiers)

    def test_it_pickles_with_its_padding(self, tok):
        copy = pickle.loads(pickle.dumps(tok))
        assert (copy.fingerprint, copy.layout) == (tok.fingerprint, tok.layout)

    @pytest.mark.parametrize("method", ["fork", "spawn"])
    def test_it_works_in_a_child_process(self, tok, method):
        expected = (tok.tokenize(self.sample), tok.fingerprint)
        context = multiprocessing.get_context(method)
        queue = context.Queue()
        child = context.Process(target=_tokenize_into, args=(queue, tok, self.sample))
        child.start()
        try:
            assert queue.get(timeout=120) == expected
        finally:
            child.kill()
            child.join()
