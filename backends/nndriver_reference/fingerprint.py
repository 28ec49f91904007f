"""FarmHash's 64-bit fingerprint, which LSH_PROJECTION is defined by, of many keys of one length."""

import numpy as np

from nndriver.model.types import Array

_K0, _K1, _K2 = map(np.uint64, (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F))

_Pair = tuple[Array, Array]


def fingerprints(keys: Array) -> Array:
    """One uint64 for each row of at least four bytes. All arithmetic wraps."""
    length = keys.shape[1]
    if length > 64:
        return _of_long(keys)
    factor = np.full(len(keys), _K2) + np.uint64(2 * length)
    if length < 8:
        return _mix((_word(keys, 0, 4) << 3) + np.uint64(length), _word(keys, -4, 4), factor)
    first, last = _word(keys, 0), _word(keys, -8)
    if length <= 16:
        first = first + _K2
        return _mix(_turn(last, 37) * factor + first, (_turn(first, 25) + last) * factor, factor)

    head = first * (_K1 if length <= 32 else _K2)
    left, right = _blend(head, _word(keys, 8), last * factor, _word(keys, -16) * _K2, _K2)
    digest = _mix(left, right, factor)
    if length <= 32:
        return digest
    outer, inner = (left + _word(keys, -32)) * factor, (digest + _word(keys, -24)) * factor
    return _mix(*_blend(_word(keys, 16) * factor, _word(keys, 24), outer, inner, head), factor)


def _word(keys: Array, start: int, size: int = 8) -> Array:
    return np.ascontiguousarray(keys[:, start:][:, :size]).view(f"<u{size}")[:, 0].astype(np.uint64)


def _turn(words: Array, bits: int) -> Array:
    return (words >> bits) | (words << 64 - bits)


def _fold(words: Array) -> Array:
    return np.asarray(words ^ (words >> 47))


def _mix(first: Array, second: Array, factor: Array) -> Array:
    return np.asarray(_fold((second ^ _fold((first ^ second) * factor)) * factor) * factor)


def _blend(a: Array, b: Array, c: Array, d: Array, salt: Array | np.uint64) -> _Pair:
    return _turn(a + b, 43) + _turn(c, 30) + d, a + _turn(b + salt, 18) + c


def _absorb(chunk: Array, first: Array, second: Array) -> _Pair:
    """Mixes 32 bytes into a pair of state words."""
    start, last = first + _word(chunk, 0), _word(chunk, 24)
    total = start + _word(chunk, 8) + _word(chunk, 16)
    return total + last, _turn(second + start + last, 21) + _turn(total, 44) + start


def _of_long(keys: Array) -> Array:
    """Hashes long keys in blocks of 64 bytes. The last block overlaps the one before it."""
    length, zero = keys.shape[1], np.zeros(len(keys), np.uint64)
    y = (zero + 81) * _K1 + 113
    x, z = (zero + 81) * _K2 + _word(keys, 0), _fold(y * _K2 + 113) * _K2
    v = w = (zero, zero)
    factor, weight = zero + _K1, 1
    for start in range(0, length, 64):
        block = keys[:, min(start, length - 64) :][:, :64]
        if start + 64 >= length:
            factor, weight = factor + ((z & 0xFF) << 1), 9
            raised = w[0] + (length - 1) % 64
            v, w = (v[0] + raised, v[1]), (v[0] + 2 * raised, w[1])
        x = (_turn(x + y + v[0] + _word(block, 8), 37) * factor) ^ (w[1] * weight)
        y = _turn(y + v[1] + _word(block, 48), 42) * factor + v[0] * weight + _word(block, 40)
        z = _turn(z + w[0], 33) * factor
        v = _absorb(block, v[1] * factor, x + w[0])
        w = _absorb(block[:, 32:], z + w[1], y + _word(block, 16))
        x, z = z, x
    return _mix(_mix(v[0], w[0], factor) + _fold(y) * _K0 + z, _mix(v[1], w[1], factor) + x, factor)
