"""Our few fields against the whole schema, in the copy that transformers ships."""

import pytest
from transformers.utils.sentencepiece_model_pb2_new import ModelProto, TrainerSpec

from megatok.io.locations import locate
from megatok.tokenizer.formats.sentencepiece_file import BPE, Kind, parse_model
from tests.vocabularies import MISTRAL_MODEL, T5


def assert_same_fields(ours, theirs):
    for name in ours.DESCRIPTOR.fields_by_name:
        assert getattr(ours, name) == getattr(theirs, name), name


def test_numbers_and_defaults_are_the_schemas():
    assert {kind.name: kind for kind in Kind} == dict(ModelProto.SentencePiece.Type.items())
    assert BPE == TrainerSpec.BPE
    theirs = ModelProto(pieces=[{}], normalizer_spec={})
    ours = parse_model(theirs.SerializeToString())
    pairs = [(ours.pieces[0], theirs.pieces[0]), (ours.trainer_spec, theirs.trainer_spec)]
    for mine, reference in [*pairs, (ours.normalizer_spec, theirs.normalizer_spec)]:
        assert_same_fields(mine, reference)
        for field in mine.DESCRIPTOR.fields:
            assert field.number == reference.DESCRIPTOR.fields_by_name[field.name].number


@pytest.mark.parametrize("name", [MISTRAL_MODEL, f"{T5}/spiece.model"], ids=["bpe", "unigram"])
def test_a_model_is_read_and_loses_no_field(name):
    content = locate(name).fetch().read_bytes()
    ours, theirs = parse_model(content), ModelProto.FromString(content)
    assert_same_fields(ours.trainer_spec, theirs.trainer_spec)
    assert_same_fields(ours.normalizer_spec, theirs.normalizer_spec)
    for pair in zip(ours.pieces, theirs.pieces, strict=True):
        assert_same_fields(*pair)
    assert ModelProto.FromString(ours.SerializeToString()) == theirs
