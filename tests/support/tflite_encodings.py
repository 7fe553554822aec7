"""Operands of TFLM's DECODE for 3 by 8 values: each function gives a stream of bits and what explains it."""

import numpy as np


def header(method, parameters=0, table_length=0):
    return bytes([method, 1, 0, 0, 1, parameters, table_length]).ljust(16, b"\0")


def some_values(rng, dtype, count):
    return rng.integers(0 if dtype == "bool" else -100, 2 if dtype == "bool" else 100, count).astype(dtype)


def by_tables(rng, dtype):
    channels = 3 if dtype == "int8" else 1
    return rng.bytes(12), header(0, 3, 8) + some_values(rng, dtype, 8 * channels).tobytes()


def pruned(rng, dtype):
    return rng.bytes(3), header(2) + some_values(rng, dtype, 24).tobytes()


def huffman(size):
    """The first table takes two bits. Its codes are 0, 10 and 11, which leads to one of 0, 10 and 11."""

    def encode(rng, dtype):
        shift = 8 * size - 5
        a, b, c, d, e = (some_values(rng, dtype, 5).view(f"u{np.dtype(dtype).itemsize}")).tolist()
        short, long, link = 17 << shift, 18 << shift, 1 << shift | 1
        entries = [short | a, short | a, long | b, link, short | c, short | c, long | d, long | e]
        return rng.bytes(16), header(1, 1 << 4 | size // 4) + np.array(entries, f"<u{size}").tobytes()

    return encode


ENCODINGS = dict.fromkeys(("float32", "int32", "int64", "bool"), (by_tables, pruned)) | {
    "int8": (by_tables, pruned, huffman(2), huffman(4)),
    "int16": (by_tables, pruned, huffman(4)),
}
