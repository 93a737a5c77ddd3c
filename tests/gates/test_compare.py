import json
import struct

import numpy as np
import pytest

from cmfjax.errors import FormatError, InputError
from cmfjax.gates import dump_logits, dumps, logits_compare
from cmfjax.gates.checks.identity import check_identity
from cmfjax.routing import Lanes
from tests.support import edits, reference, tiny

FULL = [(index, 0) for index in range(4)]
PROMPTS = ["who wrote Hamlet", tiny.parcel(502), "hi"]


def write_dump(path, records, changed=None, meta=None):
    with path.open("wb") as stream:
        for index, route in records:
            logits = (changed or {}).get(index, np.arange(6).reshape(2, 3) * index)
            stream.write(
                struct.pack("<IBII", index, route, *logits.shape) + logits.astype("<f4").tobytes()
            )
    if meta:
        dumps.meta_path(path).write_text(json.dumps(meta))
    return path


@pytest.mark.parametrize(
    ("a", "b", "changed", "expected"),
    [
        (FULL, FULL, None, {"g2_pass": True, "bit_identical": 4}),
        (FULL, [*FULL[:3], (3, 1)], {3: np.ones((2, 3))}, {"g2_pass": True, "max_abs_diff": 14}),
        (
            FULL,
            FULL,
            {0: -np.zeros((2, 3))},
            {"g2_pass": False, "differing_indices": [0], "max_abs_diff": 0},
        ),
        (FULL, FULL, {1: np.full((2, 3), np.nan)}, {"g2_pass": False, "max_abs_diff": np.inf}),
        (FULL, FULL, {2: np.ones((1, 3))}, {"g2_pass": False, "shape_mismatch": 1}),
        (FULL, FULL[:2], None, {"g2_pass": False, "only_in_a": 2, "b_backbone_bit_identical": 2}),
        (FULL[:3], FULL, None, {"g2_pass": False, "b_backbone_missing_in_a": 1}),
        (FULL, [*FULL, (2, 0)], None, {"g2_pass": False, "duplicate_indices_b": 1}),
        (
            [(0, 1), *FULL[1:]],
            FULL,
            None,
            {"g2_pass": False, "b_backbone_reference_not_backbone": 1},
        ),
        (FULL[:1], [(0, 1)], None, {"g2_pass": False, "b_backbone_records": 0}),
        ([], [], None, {"g2_pass": False}),
    ],
)
def test_verdicts(tmp_path, a, b, changed, expected):
    report = logits_compare(write_dump(tmp_path / "a", a), write_dump(tmp_path / "b", b, changed))
    assert {key: report[key] for key in expected} == expected


def test_a_prompt_taken_by_key_first_fails_though_its_logits_are_equal(tmp_path):
    b = write_dump(
        tmp_path / "b", [(0, 0), (1, 1), (2, 1), (3, 0)], meta={"key_first_indices": [1]}
    )
    report = logits_compare(write_dump(tmp_path / "a", FULL), b)
    assert (
        report["bit_identical"],
        report["a_backbone_b_key_first_indices"],
        report["g2_pass"],
    ) == (4, [1], False)


def test_only_indices(tmp_path):
    a, b = write_dump(tmp_path / "a", FULL), write_dump(tmp_path / "b", FULL, {3: np.ones((2, 3))})
    for indices, verdict in (([0, 1], True), ([0, 3], False), ([0, 9], False)):
        (tmp_path / "only").write_text(json.dumps(indices))
        assert logits_compare(a, b, tmp_path / "only")["g2_pass"] is verdict
    (tmp_path / "only").write_text(json.dumps({"indices": [0], "path": "per-op"}))
    with pytest.raises(InputError, match="records none"):
        logits_compare(a, b, tmp_path / "only")


@pytest.mark.parametrize("key", ["path", "path_fingerprint"])
def test_two_forward_paths_are_refused(tmp_path, cli, key):
    a, b = (write_dump(tmp_path / name, FULL, meta={key: name}) for name in "ab")
    outcome = cli("logits-compare", a, b)
    assert (outcome.code, outcome.out) == (2, "")
    assert "one path" in outcome.err


def test_a_truncated_dump_is_refused(tmp_path):
    a = write_dump(tmp_path / "a", FULL)
    (tmp_path / "b").write_bytes(a.read_bytes()[:-3])
    with pytest.raises(FormatError, match="record 3 runs past"):
        logits_compare(a, tmp_path / "b")


def test_dumps_of_a_taught_file_pass_and_hold_the_real_logits(genome, taught, tmp_path, cli):
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", PROMPTS)
    for name, model in (("a", genome), ("b", taught.path)):
        summary = cli(
            "dump-logits",
            model,
            "--prompts-jsonl",
            prompts,
            "--tokens",
            4,
            "--out",
            tmp_path / name,
        ).json
    assert (summary["route_counts"], summary["path"]) == ({"backbone": 2, "parcels": 1}, "per-op")
    data = (tmp_path / "b").read_bytes()
    assert struct.unpack_from("<IBII", data, len(data) // 3) == (1, 1, 5, tiny.VOCAB)
    expected = reference.logits(
        tiny.random_tensors(), Lanes(genome).frame.encode_prompt(PROMPTS[0])
    )[-1]
    np.testing.assert_allclose(np.frombuffer(data, "<f4", tiny.VOCAB, 13), expected, atol=1e-4)
    outcome = cli("logits-compare", tmp_path / "a", tmp_path / "b")
    assert (outcome.code, outcome.json["differing_indices"]) == (0, [1])


def test_an_interrupted_dump_leaves_no_file(genome, tmp_path):
    def interrupt(task, done, total):
        if done == 2:
            raise KeyboardInterrupt

    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", PROMPTS)
    with pytest.raises(KeyboardInterrupt):
        dump_logits(genome, prompts, tmp_path / "a", tokens=4, progress=interrupt)
    assert list(tmp_path.iterdir()) == [prompts]


@pytest.mark.parametrize("rows", [None, 1])
def test_the_streaming_check_catches_one_changed_bit(genome, taught, tmp_path, rows):
    changed = taught.copy_to(tmp_path)
    edits.tensor_bytes(changed, "model.norm.weight")[1] ^= 1
    lanes = Lanes(changed)
    report = check_identity(Lanes(genome), lanes, PROMPTS, lanes.decide(PROMPTS), 4, rows=rows)
    assert (report["g2_pass"], report["b_backbone_bit_identical"]) == (False, 0)
    assert 0 < report["b_backbone_max_abs_diff"] < 1e-3


def test_remembered_digests_spare_the_reference_and_hide_no_fault(genome, taught, tmp_path):
    def check(reference, candidate, tokens=4):
        lanes = Lanes(candidate)
        sides = Lanes(reference), lanes, PROMPTS, lanes.decide(PROMPTS, "backbone")
        report = check_identity(*sides, tokens, cache=tmp_path / "cache")
        return report["g2_pass"], report["reference_remembered"]

    assert [check(genome, taught.path) for _ in range(2)] == [(True, 0), (True, len(PROMPTS))]
    assert check(genome, taught.path, tokens=5) == (True, 0)
    changed = taught.copy_to(tmp_path)
    edits.tensor_bytes(changed, "model.norm.weight")[1] ^= 1
    assert check(genome, changed) == check(changed, taught.path) == (False, 0)
