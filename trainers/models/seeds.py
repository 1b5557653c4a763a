"""Seeds that are the same in every process, as Python's own hash is not."""

import hashlib


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())
