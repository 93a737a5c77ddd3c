import numpy as np
import pytest

from cmfjax.errors import InputError
from cmfjax.trace import STAGES, read_tensor, write_tensor
from cmfjax.trace.aprt import BadMagicError, BodyLengthError, ShortHeaderError
from cmfjax.trace.stages import parse_layers, parse_stages


@pytest.mark.parametrize(
    ("layer", "values", "data"),
    [
        (0, [], b"APRT\0\0\0\0\0\0\0\0"),
        (3, [[1.0], [-2.0]], b"APRT\3\0\0\0\2\0\0\0\0\0\x80\x3f\0\0\0\xc0"),
        (None, [0.0], b"APRT\xff\xff\xff\xff\1\0\0\0\0\0\0\0"),
        (2**32 - 2, [], b"APRT\xfe\xff\xff\xff\0\0\0\0"),
    ],
)
def test_bytes(tmp_path, layer, values, data):
    write_tensor(tmp_path / "t", layer, values)
    assert (tmp_path / "t").read_bytes() == data
    found_layer, found = read_tensor(tmp_path / "t")
    assert (found_layer, found.tolist()) == (layer, np.ravel(values).tolist())


def test_nan_payloads_and_negative_zero_keep_their_bits(tmp_path):
    bits = np.array([0x7FC12345, 0x7F800001, 0xFFC00000, 0x80000000], np.uint32)
    write_tensor(tmp_path / "t", 0, bits.view(np.float32))
    assert read_tensor(tmp_path / "t")[1].tobytes() == bits.tobytes()


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"APRT\0\0\0\0\0\0\0", ShortHeaderError),
        (b"GGUF\0\0\0\0\0\0\0\0", BadMagicError),
        (b"APRT\0\0\0\0\2\0\0\0" + bytes(7), BodyLengthError),
        (b"APRT\0\0\0\0\1\0\0\0" + bytes(8), BodyLengthError),
        (b"APRT\0\0\0\0\xff\xff\xff\xff", BodyLengthError),
    ],
)
def test_each_fault_has_its_own_error(tmp_path, data, error):
    (tmp_path / "t").write_bytes(data)
    with pytest.raises(error):
        read_tensor(tmp_path / "t")


def test_lists_of_stages_and_layers():
    assert parse_stages(" LM_HEAD, layer_output ,embedding") == (
        "embedding",
        "post_ffn_residual",
        "lm_head",
    )
    assert parse_stages("All") == STAGES
    assert parse_layers("0, 4-5,7..9", 9) == {0, 4, 5, 7, 8}
    for text, message in (
        ("", "empty"),
        ("lm_head,", "empty"),
        ("ffn_upp", "did you mean 'ffn_up'"),
    ):
        with pytest.raises(InputError, match=message):
            parse_stages(text)
    for text in ("9", "3-1", "x", ""):
        with pytest.raises(InputError, match="names no layers"):
            parse_layers(text, 9)
