"""The settings and pieces in a SentencePiece model file, which its library does not show.

sentencepiece's own generated classes need the very newest protobuf, which training environments
seldom hold. So the fields that we read are declared here. A message keeps all others as they are.
"""

from enum import IntEnum
from functools import cache
from typing import Any

from megatok.errors import FileError, library_failure

BPE = 2  # a model_type


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_SCHEMA = """
name: "model.proto"
message_type {
  name: "Model"
  field { number: 1 name: "pieces" type_name: "Piece" label: LABEL_REPEATED }
  field { number: 2 name: "trainer_spec" type_name: "Trainer" }
  field { number: 3 name: "normalizer_spec" type_name: "Normalizer" }
}
message_type {
  name: "Piece"
  field { number: 1 name: "piece" type: TYPE_STRING }
  field { number: 2 name: "score" type: TYPE_FLOAT }
  field { number: 3 name: "type" type: TYPE_INT32 default_value: "1" }
}
message_type {
  name: "Trainer"
  field { number: 3 name: "model_type" type: TYPE_INT32 default_value: "1" }
  field { number: 24 name: "treat_whitespace_as_suffix" type: TYPE_BOOL }
  field { number: 35 name: "byte_fallback" type: TYPE_BOOL }
}
message_type {
  name: "Normalizer"
  field { number: 2 name: "precompiled_charsmap" type: TYPE_BYTES }
  field { number: 3 name: "add_dummy_prefix" type: TYPE_BOOL default_value: "true" }
  field { number: 4 name: "remove_extra_whitespaces" type: TYPE_BOOL default_value: "true" }
  field { number: 5 name: "escape_whitespaces" type: TYPE_BOOL default_value: "true" }
}
"""


def parse_model(content: bytes) -> Any:
    message = _message_class()
    with library_failure(FileError, "it is cut short, or no SentencePiece model"):
        model = message.FromString(content)
    if not model.HasField("normalizer_spec"):  # it follows the pieces, so a cut file lacks it
        raise FileError("it is cut short, or no SentencePiece model.")
    return model


@cache
def _message_class() -> Any:
    from google.protobuf import descriptor_pb2, message_factory, text_format

    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["Model"]
