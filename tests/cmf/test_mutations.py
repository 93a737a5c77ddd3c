"""A damaged file opens correctly or raises our error, and never allocates by a field's say-so."""

import json
import struct
import tracemalloc
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cmfjax import cmf
from cmfjax.cmf import directory, dtypes
from cmfjax.cmf.decode import decode
from cmfjax.cmf.envelope import Span
from cmfjax.cmf.summary import summarise
from cmfjax.errors import CmfjaxError, FormatError
from cmfjax.model import ModelConfig
from cmfjax.model.nn import layout
from cmfjax.routing import policy

seeded = settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2**31,
    2**64,
    10**400,
    1.5,
    -1e308,
    "",
    "x",
    "\ud800",
    [],
    [None],
    {},
    {"a": 1},
]


@pytest.fixture(scope="module")
def original(taught):
    return cmf.open(taught.path)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("mutations") / "m.cmf"


def try_to_use(path, data, original):
    path.unlink(missing_ok=True)  # an earlier example may still have it mapped
    path.write_bytes(data)
    tracemalloc.start()
    try:
        with suppress(CmfjaxError):
            file = cmf.open(path)
            summarise(file)
            intact = not cmf.verify(file)
            for name in file.tensors:
                values = file.dequantize(name)
                assert not intact or values.tobytes() == original.dequantize(name).tobytes()
            config = ModelConfig.from_arch(file.header["arch"])
            layout.check_tensors(
                config, {n: e.shape for n, e in file.tensors.items() if directory.is_trunk(n)}
            )
            policy.Policy.of(file)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(original.parts[0].content)
    finally:
        tracemalloc.stop()


def with_header(file, text):
    [part] = file.parts
    spans = replace(part.envelope, header=Span(len(part.content), len(text)), header_hash=0)
    return spans.pack() + part.content[128:].tobytes() + text


@seeded
@given(st.data())
def test_changed_bytes(original, scratch, data):
    [part] = original.parts
    content, spans = part.content.copy(), part.envelope
    region = data.draw(
        st.sampled_from([Span(0, 128), spans.directory, spans.header, Span(0, len(content))])
    )
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(region.offset, region.end - 1))] = data.draw(
            st.integers(0, 255)
        )
    try_to_use(scratch, content.tobytes(), original)


@settings(seeded, max_examples=60)
@given(st.data())
def test_every_truncation_is_refused(original, scratch, data):
    content = original.parts[0].content
    scratch.unlink(missing_ok=True)
    scratch.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(FormatError):
        cmf.open(scratch)


@settings(seeded, max_examples=500)
@given(st.data(), st.booleans())
def test_odd_header_values(original, scratch, data, sealed):
    header = json.loads(json.dumps(original.header))
    if not sealed:  # the trunk hash would otherwise stop every change to `arch`
        header = {key: header[key] for key in ("version", "arch", "quant_type", "tokenizer_config")}
    parent, key = {"root": header}, "root"
    while (
        isinstance(parent[key], dict | list)
        and parent[key]
        and (key == "root" or data.draw(st.integers(0, 5)))
    ):
        parent = parent[key]
        key = data.draw(
            st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent)))
        )
    parent[key] = data.draw(st.sampled_from(ODD_VALUES))
    changed = bytearray(with_header(original, json.dumps(header).encode()))
    if not sealed:
        changed[12:16] = struct.pack("<I", 1)
    try_to_use(scratch, changed, original)


@seeded
@given(
    st.sampled_from(dtypes.NAMES),
    st.sampled_from([0, 1, 8, 9]),
    st.sampled_from([0, 32, 128]),
    st.integers(0, 40),
    st.integers(0, 99),
)
def test_arbitrary_payloads(dtype, rows, columns, extra, seed):
    with suppress(CmfjaxError):
        size = dtypes.payload_size(dtype, (rows, columns)) + extra * (
            dtype in dtypes.VARIABLE_LENGTH
        )
        payload = np.random.default_rng(seed).integers(0, 9 if seed % 2 else 256, size, np.uint8)
        values = decode(dtype, (rows, columns), payload)
        assert (values.shape, values.dtype) == ((rows, columns), np.float32)


@pytest.mark.parametrize("depth", [70, 100_000])
def test_the_nesting_limit(original, scratch, depth):
    scratch.unlink(missing_ok=True)
    scratch.write_bytes(with_header(original, b"[" * depth + b"]" * depth))
    with pytest.raises(FormatError, match="deeper than 64"):
        cmf.open(scratch)


def test_the_limits_on_tensor_count_and_header_size(original):
    with pytest.raises(FormatError, match="the limit is 1000000"):
        directory.parse(memoryview(struct.pack("<QQ", 2**60, 16)), 0)
    spans = replace(original.parts[0].envelope, header=Span(128, 2**30))
    with pytest.raises(FormatError, match="larger than the limit"):
        spans.parse(spans.pack(), 2**40)


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux's page counts")
def test_opening_reads_no_weights(original, tmp_path):
    def resident_megabytes():
        mapping = Path("/proc/self/smaps").read_text().partition(str(tmp_path / "large.cmf"))[2]
        return int(mapping.partition("Rss:")[2].split()[0]) / 1024

    header = {key: original.header[key] for key in ("arch", "quant_type")}
    tensors = [cmf.Tensor("weights", "u8", np.ones(64 << 20, np.uint8))]
    cmf.write(tmp_path / "large.cmf", header, tensors, vocab=original.vocab, genome_id="large")
    file = cmf.open(tmp_path / "large.cmf")
    assert resident_megabytes() < 8
    cmf.verify(file)
    assert resident_megabytes() >= 64
