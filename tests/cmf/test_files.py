import json
import struct

import ml_dtypes
import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.errors import CmfjaxError, FormatError, InputError
from cmfjax.model import convert
from tests.support import edits, tiny


def test_upstream_files_verify_and_decode(shared):
    manifest = json.loads((shared / "cmf/manifest.json").read_text())
    for name, facts in manifest.items():
        if "expected" in facts:
            file, expected = (
                cmf.open(shared / "cmf" / name),
                np.load(shared / "cmf" / facts["expected"]),
            )
            assert cmf.verify(file) == []
            assert set(expected) == set(file.tensors)
            for tensor, values in expected.items():
                np.testing.assert_allclose(
                    file.dequantize(tensor), values, rtol=4e-7, err_msg=tensor
                )


@pytest.mark.parametrize(
    ("quant", "dtype"), [("f32", "f4"), ("f16", "f2"), ("bf16", ml_dtypes.bfloat16)]
)
def test_float_conversion_is_plain_rounding(checkpoint, tmp_path, quant, dtype):
    convert(checkpoint, tmp_path / "m.cmf", quant)
    file = cmf.open(tmp_path / "m.cmf")
    assert (file.header["genome"]["status"], file.header["genome"]["encoding"]) == ("sealed", quant)
    assert [event["event"] for event in file.header["lineage"]] == ["birth"]
    assert file.vocab == (checkpoint / "tokenizer.json").read_bytes()
    for name, values in tiny.random_tensors().items():
        np.testing.assert_array_equal(file.dequantize(name), values.astype(dtype).astype("f4"))


def test_envelope_layout(genome):
    data = genome.read_bytes()
    magic, version, _, features, header_at, header_size, _, _, data_at = struct.unpack_from(
        "<4sIII5Q", data
    )
    assert (magic, version, features, header_at, data_at % 4096) == (b"CMF\x01", 2, 0x2001, 128, 0)
    assert json.loads(data[128 : 128 + header_size])["arch"]["num_layers"] == tiny.LAYERS


def test_verify_names_the_damaged_tensor(genome_copy, cli):
    assert cli("verify", genome_copy).code == 0
    edits.tensor_bytes(genome_copy, edits.UP)[5] ^= 1
    outcome = cli("verify", genome_copy)
    assert outcome.code == 1
    assert edits.UP in outcome.err


def test_info_lists_tensors(genome, cli):
    summary = cli("info", genome, "--tensors", "model.norm", "--json").json
    assert summary["parameters"] == sum(x.size for x in tiny.random_tensors().values())
    assert [tensor["name"] for tensor in summary["tensors"]] == ["model.norm.weight"]
    assert "sealed as tiny" in cli("info", genome).out


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: b"GGUF" + data[4:], "not a CMF file"),
        (lambda data: data[:-10], "truncated"),
        (lambda data: data[:4] + b"\3" + data[5:], "version 3"),
        (lambda data: data[:13] + b"\xa0" + data[14:], "unknown feature"),
        (lambda data: data[:13] + b"\0" + data[14:], "GENOME disagrees"),
        (lambda data: data.replace(b"10000.0", b"20000.0", 1), "changed after it was sealed"),
        (lambda data: data.replace(b'"arch"', b'"arc_"', 1), "has no 'arch'"),
    ],
)
def test_damaged_files_are_refused_with_the_cause(genome_copy, damage, message):
    genome_copy.write_bytes(damage(genome_copy.read_bytes()))
    with pytest.raises(CmfjaxError, match=message):
        cmf.open(genome_copy)


def test_an_invalid_file_is_never_published(genome, tmp_path):
    header = {key: cmf.open(genome).header[key] for key in ("arch", "quant_type")}
    with pytest.raises(FormatError, match="listed twice"):
        cmf.write(tmp_path / "m.cmf", header, [cmf.Tensor("a", "f32", np.ones(2))] * 2)
    assert list(tmp_path.iterdir()) == []


def test_convert_does_not_overwrite_unasked(checkpoint, genome_copy):
    before = genome_copy.read_bytes()
    with pytest.raises(InputError, match="already exists"):
        convert(checkpoint, genome_copy, "f16")
    assert genome_copy.read_bytes() == before
