import json

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.cmf import jsontext


def plain_hash64(data):
    def mix(x):
        for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            x = (x ^ x >> 33) * factor % 2**64
        return x ^ x >> 33

    total = 0
    for index in range(-(-len(data) // 8)):
        word = int.from_bytes(data[8 * index : 8 * index + 8], "little")
        total ^= mix(word) ^ index * 0x9E3779B97F4A7C15 % 2**64
    return mix(total ^ len(data))


def test_published_values():
    assert cmf.hash64(b"") == 0
    assert cmf.hash64(b"abc") == 0x2331A18680193F35


@pytest.mark.parametrize("size", [1, 7, 8, 9, 131_071, 131_072, 131_080, 300_001])
def test_blocked_hash_equals_the_word_by_word_one(size):
    data = np.random.default_rng(size).bytes(size)
    assert cmf.hash64(data) == plain_hash64(data)


def test_trunk_hashes_of_upstream_files(shared):
    manifest = json.loads((shared / "cmf/manifest.json").read_text())
    for name in ("rust-dtypes.cmf", "rust-qwen3-q4tp.cmf"):
        assert cmf.open(shared / "cmf" / name).trunk_hash == int(
            manifest[name]["trunk_hash_derived"], 16
        )


@pytest.mark.parametrize(
    ("stored", "canonical"),
    [
        ("1e-05", "0.00001"),
        ("1.5e-05", "0.000015"),
        ("1e-06", "1e-6"),
        ("1e6", "1000000.0"),
        ("10000", "10000"),
        ("-0.0", "-0.0"),
        ("1.1386294361119891", "1.1386294361119893"),
    ],
)
def test_numbers_keep_their_spelling_and_hash_as_serde_prints_them(stored, canonical):
    value = jsontext.loads(f'{{"b":{stored},"a":"é"}}'.encode(), "test")
    assert jsontext.dumps(value).decode() == f'{{"b":{stored},"a":"é"}}'
    assert jsontext.canonical(value).decode() == f'{{"a":"é","b":{canonical}}}'
