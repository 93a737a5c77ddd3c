import struct

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.cmf import dtypes
from cmfjax.cmf.decode import decode
from cmfjax.cmf.encode import encode
from cmfjax.errors import InputError, UnsupportedError

RNG = np.random.default_rng(0)


def decoded(dtype, shape, *parts):
    payload = b"".join(part if isinstance(part, bytes) else part.tobytes() for part in parts)
    return decode(dtype, shape, np.frombuffer(payload, np.uint8))


def sign_bits(signs):
    return np.packbits(signs > 0, bitorder="little")


def test_mxfp4():
    nibbles = bytes([0x21, 0xF7] + [0] * 14)
    values = decoded("mxfp4", (2, 32), nibbles * 2, bytes([128, 255]))
    assert values[0, :5].tolist() == [1, 2, 12, -12, 0]
    assert np.isnan(values[1]).all()


def test_q1g():
    signs, scales = RNG.choice([-1, 1], (2, 256)), np.float16([1, 2, 3, 4])
    expected = signs * scales.repeat(128).reshape(2, 256)
    np.testing.assert_array_equal(decoded("q1g", (2, 256), sign_bits(signs), scales), expected)


def test_blr():
    parts, expected = [struct.pack("<4B3I", 0x4C, 1, 2, 0, 8, 16, 24)], 0
    for _ in range(2):
        rows, columns, middle = (RNG.normal(size=n).astype(np.float16) for n in (16, 24, 8))
        u, v = RNG.choice([-1.0, 1.0], (16, 8)), RNG.choice([-1.0, 1.0], (8, 24))
        parts += [rows, columns, middle, sign_bits(u), sign_bits(v)]
        expected += np.diag(rows) @ u @ np.diag(middle) @ v @ np.diag(columns)
    np.testing.assert_allclose(decoded("blr", (16, 24), *parts), expected, atol=1e-5)


def test_reserved_dtypes_are_refused_by_name():
    with pytest.raises(UnsupportedError, match="mix8_4"):
        decoded("mix8_4", (1, 32), bytes(32))


@pytest.mark.parametrize(
    ("dtype", "error"),
    [("q8_row", 0.009), ("q8_2f", 0.009), ("q4_block", 0.11), ("q4_tiled", 0.11), ("q4tp", 0.11)],
)
def test_quantisers_lose_no_more_than_their_step_size(dtype, error):
    values = (RNG.normal(size=(24, 352)) * RNG.uniform(0.01, 1, (24, 1))).astype(np.float32)
    values[3], values[4, :32] = 0, 0
    payload = encode(dtype, values)
    assert len(payload) == dtypes.payload_size(dtype, values.shape)
    restored = decode(dtype, values.shape, payload)
    assert np.linalg.norm(restored - values) < error * np.linalg.norm(values)
    assert not restored[values == 0].any()


@pytest.mark.parametrize(
    "dtype", ["f16", "bf16", "q8_row", "q8_2f", "q4_block", "q4_tiled", "q4tp"]
)
def test_our_encoders_are_as_accurate_as_upstreams(shared, dtype):
    file = cmf.open(shared / "cmf/rust-dtypes.cmf")
    source = file.dequantize("a.f32")
    ours = decode(dtype, source.shape, encode(dtype, source))
    assert np.linalg.norm(ours - source) <= 1.02 * np.linalg.norm(
        file.dequantize(f"a.{dtype}") - source
    )


@pytest.mark.parametrize(("dtype", "value"), [("f16", 1e6), ("q8_row", np.nan), ("q4_block", 1e9)])
def test_values_that_a_dtype_cannot_hold_are_refused(dtype, value):
    with pytest.raises(InputError):
        encode(dtype, np.full((1, 32), value, np.float32))


def test_dequant_writes_values_and_keeps_names_inside_its_folder(genome, tmp_path, cli):
    header = {key: cmf.open(genome).header[key] for key in ("arch", "quant_type")}
    cmf.write(tmp_path / "m.cmf", header, [cmf.Tensor("../up", "f16", np.arange(6).reshape(2, 3))])
    assert (
        cli("dequant", tmp_path / "m.cmf", "--name", "../up", "--out", tmp_path / "one").code == 0
    )
    assert np.fromfile(tmp_path / "one", "<f4").tolist() == list(range(6))
    cli(
        "dequant",
        tmp_path / "m.cmf",
        "--name",
        "",
        "--all",
        "--dtype",
        "raw",
        "--out",
        tmp_path / "all",
    )
    [written] = (tmp_path / "all").iterdir()
    assert np.fromfile(written, "<f2").tolist() == list(range(6))
