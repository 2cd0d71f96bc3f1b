import pytest
from hypothesis import strategies as st

from tests.contract import Contract
from tests.vocabularies import OPTIONS, tokenizer

NULLS = ["null", "null-multimodal"]


class TestTextTypes(Contract):
    @pytest.fixture(params=[name for name in OPTIONS if name not in NULLS])
    def tok(self, request):
        return tokenizer(request.param)


class TestNullTypes(Contract):
    sample = "1 23 456 789"
    texts = st.lists(st.integers(0, 999).map(str), max_size=8).map(" ".join)

    @pytest.fixture(params=NULLS)
    def tok(self, request):
        return tokenizer(request.param)
