"""Ways to store a weight in few bits. Each gives its tensors for [n, k], and a function that unpacks them.

Scales are powers of two, and codes small enough that sums are exact in float32.
"""

import torch

from harness import I8, I32, U8


def scales(new, dtype, *shape):
    return (2.0 ** new.integers(-3, 1, *shape)).to(dtype)


def by_group(w, operation, values):
    return operation(w.unflatten(1, (values.shape[1], -1)), values[..., None]).flatten(1)


def groups(k):
    return next(k // size for size in (128, 64, 32, 16, 8, 1) if k % size == 0)


def int8(new, n, k, dtype):
    return (lambda q: q.to(dtype)), [new.integers(-128, 128, n, k, dtype=I8)]


def int8_by_row(new, n, k, dtype):
    return (lambda q, s: q.to(dtype) * s), [new.integers(-128, 128, n, k, dtype=I8), scales(new, dtype, n, 1)]


def int8_transposed(new, n, k, dtype):
    return (lambda q, s: (q * s).t()), [new.integers(-128, 128, k, n, dtype=I8), scales(new, dtype, n)]


def uint8_with_zero_points(new, n, k, dtype):
    def unpack(q, zero, s):
        return by_group(by_group(q.int(), torch.sub, zero.int()).to(dtype), torch.mul, s)

    codes = [new.integers(0, 256, n, size, dtype=U8) for size in (k, groups(k))]
    return unpack, [*codes, scales(new, dtype, n, groups(k))]


def int4(new, n, k, dtype):
    def unpack(q, s):
        return by_group(torch.stack((q & 15, q >> 4), -1).flatten(1).to(dtype) - 8, torch.mul, s)

    return unpack, [new.integers(0, 256, n, k // 2, dtype=U8), scales(new, dtype, n, groups(k))]


def int4_signed(new, n, k, dtype):
    def unpack(q, s):
        return (torch.stack((q >> 4, q << 4 >> 4), -1).flatten(1).float() * s).to(dtype)

    return unpack, [new.integers(-128, 128, n, k // 2, dtype=I8), scales(new, torch.float32, n, 1)]


def int4_in_halves(new, n, k, dtype):
    return (lambda q: torch.cat((q % 16, q // 16), 1).to(dtype)), [new.integers(0, 256, n, k // 2, dtype=U8)]


def nibbles(words, axis):
    shifts = torch.arange(8, device=words.device, dtype=I32) * 4
    return (words.unsqueeze(axis + 1) >> (shifts if axis else shifts[:, None]) & 15).flatten(axis, axis + 1)


def words(new, *shape):
    return new.integers(-(2**31), 2**31, *shape, dtype=I32)


def int4_in_words(new, n, k, dtype):
    def unpack(q, s, least):
        return by_group(by_group(nibbles(q, 1).to(dtype), torch.mul, s), torch.add, least)

    return unpack, [
        words(new, n, k // 8),
        scales(new, dtype, n, groups(k)),
        -scales(new, dtype, n, groups(k)),
    ]


def int4_stacked_from_words(new, n, k, dtype):
    def unpack(q):
        return torch.stack([q >> 4 * i & 15 for i in range(8)], -1).flatten(1).to(dtype)

    return unpack, [words(new, n, k // 8)]


def int4_in_words_down_columns(new, n, k, dtype):
    """With packed zero points, as GPTQ has them."""

    def unpack(q, zeros, s):
        codes = nibbles(q, 0).unflatten(0, (len(s), -1)) - nibbles(zeros, 1)[:, None, :n]
        return (codes.to(dtype) * s[:, None]).flatten(0, 1).t()

    return unpack, [
        words(new, k // 8, n),
        words(new, groups(k), -(-n // 8)),
        scales(new, dtype, groups(k), n),
    ]


def int2(new, n, k, dtype):
    def unpack(q):
        return (torch.stack([q >> 2 * i & 3 for i in range(4)], -1).flatten(1).to(I8) - 1).to(dtype)

    return unpack, [new.integers(0, 256, n, k // 4, dtype=U8)]


def table(new, n, k, dtype):
    """As NF4 is."""

    def unpack(q, values, s):
        return by_group(values[torch.stack((q >> 4, q & 15), -1).flatten(1).long()], torch.mul, s)

    codes = new.integers(0, 256, n, k // 2, dtype=U8)
    return unpack, [codes, new.integers(-9, 10, 16, dtype=dtype), scales(new, dtype, n, groups(k))]


def float8(new, n, k, dtype):
    codes = new.integers(-20, 21, n, k, dtype=dtype).to(torch.float8_e4m3fn)
    return (lambda q, s: q.to(dtype) * s), [codes, scales(new, dtype, n, 1)]


def float32(new, n, k, dtype):
    return (lambda w: w.to(dtype)), [new.integers(-300, 301, n, k, dtype=torch.float32)]


FORMATS = [
    int8,
    int8_by_row,
    int8_transposed,
    uint8_with_zero_points,
    int4,
    int4_signed,
    int4_in_halves,
    int4_in_words,
    int4_stacked_from_words,
    int4_in_words_down_columns,
    int2,
    table,
    float8,
    float32,
]
