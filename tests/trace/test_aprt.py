import io

import numpy as np
import pytest

from cmfjax.errors import InputError
from cmfjax.trace import STAGES, diff, read_tensor, write_tensor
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
        (b"APRT\0\0\0\0\xff\xff\xff\xff", BodyLengthError),
    ],
)
def test_each_fault_has_its_own_error(tmp_path, data, error):
    (tmp_path / "t").write_bytes(data)
    for source in (tmp_path / "t", data, io.BytesIO(data)):
        with pytest.raises(error):
            read_tensor(source)


class Trickle(io.BytesIO):
    def read(self, size):
        return super().read(min(size, 5))


def test_a_stream_holds_tensors_one_after_another():
    written = io.BytesIO()
    write_tensor(written, 3, [1.0, -2.0])
    write_tensor(written, None, [5.0])
    assert written.getvalue()[:20] == b"APRT\3\0\0\0\2\0\0\0\0\0\x80\x3f\0\0\0\xc0"
    stream = Trickle(written.getvalue())
    found = [read_tensor(source) for source in (stream, stream, written.getvalue())]
    assert [(layer, x.tolist()) for layer, x in found] == [(3, [1, -2]), (None, [5]), (3, [1, -2])]


def test_trailing_bytes_are_ignored(tmp_path):
    for name, tail in (("a", b""), ("b", b"more bytes")):
        (tmp_path / name).mkdir()
        write_tensor(path := tmp_path / name / "lm_head.bin", None, [1.0])
        path.write_bytes(path.read_bytes() + tail)
    assert read_tensor(path)[1].tolist() == [1.0]
    assert diff(tmp_path / "a", tmp_path / "b")["first_divergence"] is None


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
