"""Random bits as a function of a key, a step and an element's index.

The generator is Philox4x32-10 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy
as 1, 2, 3", SC 2011). Element `i` at step `s` takes word `i % 4` of the block whose counter is
`(i // 4, s)`, both as 64-bit numbers with the low word first. Every back end must follow this.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

Key = tuple[int, int]

_LOW = 0xFFFFFFFF
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_PIECE = 1 << 15  # indices handled at once, so that temporaries stay in cache


def make_key(seed: int, path: str, ordinal: int) -> Key:
    """The key of the `ordinal`-th random op of the module at `path`."""
    digest = hashlib.blake2b(f"{seed}/{path}/{ordinal}".encode(), digest_size=8).digest()
    return int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:], "little")


def block(counter: Sequence[np.ndarray], key: Key) -> list[np.ndarray]:
    """Four words of output for four words of counter, each held in uint64 arrays."""
    a, b, c, d = counter
    key0, key1 = key
    for _ in range(10):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (second >> 32) ^ b ^ key0, second & _LOW, (first >> 32) ^ d ^ key1, first & _LOW
        key0, key1 = (key0 + _KEY_STEPS[0]) & _LOW, (key1 + _KEY_STEPS[1]) & _LOW
    return [a, b, c, d]


def random_words(indices: np.ndarray, key: Key, step: int) -> np.ndarray:
    """One uint32 for each index."""
    flat = indices.ravel()
    words = np.empty(flat.size, np.uint32)
    time = [np.array([half], np.uint64) for half in (step & _LOW, step >> 32)]
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE]
        blocks = piece >> 2
        fresh = np.r_[True, blocks[1:] != blocks[:-1]]  # neighbours share a block
        counters = blocks[fresh].astype(np.uint64)
        table = np.stack(block([counters & _LOW, counters >> 32, *time], key))
        words[start : start + _PIECE] = table[piece & 3, np.cumsum(fresh) - 1]
    return words.reshape(indices.shape)


def keep_threshold(keep_prob: float) -> int:
    """The largest word that keeps its element."""
    return max(0, round(keep_prob * 2**32) - 1)


def keep_mask(indices: np.ndarray, keep_prob: float, key: Key, step: int) -> np.ndarray:
    return random_words(indices, key, step) <= keep_threshold(keep_prob)
