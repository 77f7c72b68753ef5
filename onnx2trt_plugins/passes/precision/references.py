"""The fp32 model's outputs for the first few inputs, so that no later step runs it again."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

Feeds = Mapping[str, np.ndarray]
Outputs = Mapping[str, Any]

_MOST = 12  # so that memory does not grow with the inputs
_SMALL = 1 << 24  # bytes of one input's outputs


class References:
    def __init__(self) -> None:
        self._outputs: dict[bytes, Outputs] = {}

    def add(self, feeds: Feeds, outputs: Outputs) -> None:
        lists = [value if isinstance(value, list) else [value] for value in outputs.values()]
        size = sum(np.asarray(item).nbytes for items in lists for item in items)
        if len(self._outputs) < _MOST and size <= _SMALL:
            self._outputs[_key(feeds)] = outputs

    def get(self, feeds: Feeds) -> Outputs | None:
        return self._outputs.get(_key(feeds))


def _key(feeds: Feeds) -> bytes:
    """By the values: a case's name need not be unique, and its seeded inputs vary."""
    digest = hashlib.sha256()
    for name, values in sorted(feeds.items()):
        digest.update(repr((name, values.shape)).encode())
        digest.update(
            values.tobytes() if values.dtype != object else repr(values.tolist()).encode()
        )
    return digest.digest()
