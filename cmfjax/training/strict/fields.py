"""The field types of xlog's records, and the checks that Rust's types make for free."""

import hashlib

from cmfjax.errors import InputError
from cmfjax.training.thresholds import U64_MAX

NO_DIGEST = bytes(32)


def require(holds: object, message: str) -> None:
    if not holds:
        raise InputError(message)


def require_digests(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        is_digest = isinstance(value, bytes) and len(value) == 32
        require(is_digest, f"{type(owner).__name__}.{name} must be 32 bytes, not {value!r}")


def require_words(owner: object, *names: str) -> None:
    """Each named field is an unsigned 64-bit integer, or a sequence of them."""
    for name in names:
        value = getattr(owner, name)
        for word in value if hasattr(value, "__len__") else [value]:
            require(
                hasattr(word, "__index__") and 0 <= word <= U64_MAX,
                f"{type(owner).__name__}.{name} takes integers from 0 to 2^64 - 1, not {word!r}",
            )


def encode(*parts: bytes | int) -> bytes:
    """Bytes as they are, and integers as little-endian 64-bit words."""
    return b"".join(p if isinstance(p, bytes) else int(p).to_bytes(8, "little") for p in parts)


def digest(*parts: bytes | int) -> bytes:
    return hashlib.sha256(encode(*parts)).digest()
