"""Hashes of a vocabulary and its rules. Manifests store them, so they must never change."""

import hashlib
import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any

VERSION = "v1"
IDS_PER_DIGEST = 1024


def vocabulary_digests(meanings: Sequence[bytes]) -> list[str]:
    """One short hash for each run of ids, so that a mismatch can say where it lies."""
    digests = []
    for start in range(0, len(meanings), IDS_PER_DIGEST):
        run = meanings[start : start + IDS_PER_DIGEST]
        lengths = struct.pack(f"<{len(run)}I", *map(len, run))
        digests.append(hashlib.sha256(lengths + b"".join(run)).hexdigest()[:16])
    return digests


def fingerprint(digests: Sequence[str], rules: Mapping[str, Any]) -> str:
    """`rules` holds JSON values and bytes."""
    canonical = json.dumps([digests, rules], sort_keys=True, default=hash_bytes)
    return f"{VERSION}:{hashlib.sha256(canonical.encode()).hexdigest()[:32]}"


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
