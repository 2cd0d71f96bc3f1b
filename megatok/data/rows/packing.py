"""Fitting whole samples into rows of one length."""

from bisect import bisect_left, insort
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray


def pack(lengths: NDArray[np.int64], capacity: int) -> NDArray[np.int64]:
    """The row of each sample: longest first, each into the fullest row that has room for it."""
    rows = np.empty(len(lengths), np.int64)
    rooms: list[int] = []  # sorted, and each once, so there are at most `capacity`
    rows_with: defaultdict[int, list[int]] = defaultdict(list)
    count = 0
    order = np.argsort(-lengths, kind="stable")
    for sample, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect_left(rooms, length)
        if place == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[place]
        rows[sample] = row
        if not rows_with[room - length]:
            insort(rooms, room - length)
        rows_with[room - length].append(row)
    return rows
