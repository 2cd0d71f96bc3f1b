"""Having Megatron's servers stop where a conversation tokenizer ends a turn, not just at eod."""

import copy
from functools import cache
from typing import Any

from megatok.tokenizer.base import Tokenizer
from megatok.tools.megatron.patching import Function, named_arguments, wrap


def install_for(tokenizer: Tokenizer) -> None:
    if getattr(tokenizer, "stop_ids", []) not in ([], [tokenizer.eod]):
        _install()


@cache
def _install() -> None:
    from megatron.core.inference.engines.dynamic_engine import DynamicInferenceEngine
    from megatron.core.inference.text_generation_controllers.text_generation_controller import (
        TextGenerationController,
    )

    wrap(TextGenerationController, "__init__", _set_up)
    wrap(TextGenerationController, "update_generation_status", _static_step)
    # The dynamic engine has stop words from 0.16. By 0.21 it reads `generation_config` itself.
    check = "_check_stop_words_for_request_post_append"
    reads_config = hasattr(TextGenerationController, "terminating_token_ids")
    if hasattr(DynamicInferenceEngine, check) and not reads_config:
        wrap(DynamicInferenceEngine, check, _dynamic_step)


def _set_up(stock: Function, *a: Any, **kw: Any) -> None:
    """The first stop is eod, for the server alone: datasets must keep the true one."""
    arguments = named_arguments(stock, *a, **kw)
    if stop_ids := getattr(arguments["tokenizer"], "stop_ids", None):
        arguments["tokenizer"] = copy.copy(arguments["tokenizer"])
        arguments["tokenizer"].eod = stop_ids[0]
    stock(**arguments)


def _further_stops(tokenizer: Any, termination_id: int | None) -> list[int]:
    """None for a request that names its own end, or asks not to stop."""
    is_default = termination_id in (None, tokenizer.eod)
    return getattr(tokenizer, "stop_ids", [])[1:] if is_default else []


def _static_step(stock: Function, *a: Any, **kw: Any) -> Any:
    given = named_arguments(stock, *a, **kw)
    latest = given["updated_prompts_tokens"][:, given["current_context_end_position"]]
    for stop in _further_stops(given["self"].tokenizer, given.get("termination_id")):
        has_stopped = (latest == stop) & given["generation_started"]
        given["is_generation_done_tensor"] = given["is_generation_done_tensor"] | has_stopped
    return stock(**given)


def _dynamic_step(stock: Function, engine: Any, request: Any, **options: Any) -> Any:
    """The request's own stop words, and then the further stops, which are kept as eod is."""
    found = stock(engine, request, **options)
    words, settings = request.stop_word_ids, request.sampling_params
    stops = _further_stops(engine.controller.tokenizer, settings.termination_id)
    has_stopped = found[0] if isinstance(found, tuple) else found
    latest = request.generated_tokens[-1 - getattr(engine, "num_speculative_tokens", 0) :]
    if has_stopped or set(stops).isdisjoint(latest):
        return found
    request.stop_word_ids, request.sampling_params = [[each] for each in stops], copy.copy(settings)
    request.sampling_params.detokenize_stop_sequence = True  # or some versions cut it off
    try:
        return stock(engine, request, **options)
    finally:
        request.stop_word_ids, request.sampling_params = words, settings
