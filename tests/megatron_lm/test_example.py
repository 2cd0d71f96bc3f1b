"""Python 3.12 installs the newest megatron-core, so the example must run on that one too."""

from tests.unit_tests.test_training_example import (  # noqa: F401
    test_the_example_goes_from_text_to_a_trained_gpt_on_two_ranks,
)
