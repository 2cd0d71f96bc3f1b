"""Timing for the benchmarks that compare calls within one process."""

import time
from collections.abc import Callable


def best_seconds(*calls: Callable[[], object], repeats: int = 7, number: int = 1) -> list[float]:
    """Each call's fastest time. They take turns, so that a slow spell of the machine hits all."""
    best = [float("inf")] * len(calls)
    for _ in range(repeats):
        for place, call in enumerate(calls):
            start = time.perf_counter()
            for _ in range(number):
                call()
            best[place] = min(best[place], (time.perf_counter() - start) / number)
    return best
