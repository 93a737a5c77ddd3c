import tracemalloc

import numpy as np
import pytest

from cmfjax.trace import diff, write_tensor


def write_folder(folder, tensors):
    """As another program would write it, with no sidecar."""
    for (layer, stage), values in tensors.items():
        path = folder / ("" if layer is None else f"layer-{layer}") / f"{stage}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_tensor(path, layer, values)
    return folder


def compare(tmp_path, a, b, stage="x", **tolerance):
    folders = (
        write_folder(tmp_path / side, {(0, stage): values}) for side, values in (("a", a), ("b", b))
    )
    return diff(*folders, **tolerance)["stages"][0]


def test_statistics_match_float64_across_chunks(tmp_path):
    rng = np.random.default_rng(0)
    stored = rng.normal(size=200_001).astype(np.float32)
    other = (stored + rng.normal(0, 0.01, len(stored))).astype(np.float32)
    other[150_000] += 1
    row, a, b = compare(tmp_path, stored, other), stored.astype(float), other.astype(float)
    assert row["worst"] == {"index": 150_000, "a": a[150_000], "b": b[150_000]}
    assert row["max_abs"] == np.abs(a - b).max()
    assert row["max_rel"] == (np.abs(a - b) / np.maximum(np.abs(a), np.abs(b))).max()
    assert row["rms"] == pytest.approx(np.sqrt(np.mean((a - b) ** 2)), rel=1e-12)
    assert row["cosine"] == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b), rel=1e-12)


@pytest.mark.parametrize(
    ("a", "b", "tolerance", "status"),
    [
        ([], [], {}, "equal"),
        ([0.0], [-0.0], {}, "different"),
        ([0.0], [-0.0], {"atol": 0}, "equal"),
        ([1.0], [1.25], {"atol": 0.25}, "equal"),
        ([1.0], [1.25], {"atol": 0.24}, "different"),
        ([100.0], [101.0], {"rtol": 0.011}, "equal"),
        ([np.nan, np.inf], [np.nan, np.inf], {"atol": 0}, "equal"),
        ([1.0], [np.nan], {"atol": 1e30}, "different"),
        ([np.inf], [-np.inf], {"rtol": 1e30}, "different"),
        ([1.0], [1.0, 1.0], {"atol": 1e30}, "different_length"),
    ],
)
def test_what_counts_as_equal(tmp_path, a, b, tolerance, status):
    assert compare(tmp_path, a, b, **tolerance)["status"] == status


def test_a_non_finite_value_is_counted_and_is_the_worst(tmp_path):
    row = compare(tmp_path, [0, 1, 2], [9, np.nan, 2])
    assert (row["non_finite_a"], row["non_finite_b"], row["worst"]["index"], row["max_abs"]) == (
        0,
        1,
        1,
        9,
    )


def test_expert_ids_take_no_tolerance(tmp_path):
    assert compare(tmp_path, [3], [4], "moe_router_indices", atol=10)["status"] == "different"


def test_the_first_divergence_is_in_computation_order(tmp_path, cli):
    keys = [
        (None, "lm_head"),
        (10, "attn_norm"),
        (2, "ffn_gate"),
        (2, "q_post_rope"),
        (0, "embedding"),
    ]
    a = write_folder(tmp_path / "a", dict.fromkeys(keys, (1,)))
    b = write_folder(tmp_path / "b", dict.fromkeys(keys[:-1], (2,)) | {keys[-1]: [1]})
    outcome = cli("diff", a, b, "--json", "--plot", tmp_path / "errors.png")
    assert (outcome.code, [(r["layer"], r["stage"]) for r in outcome.json["stages"]]) == (
        1,
        keys[::-1],
    )
    assert outcome.json["first_divergence"] == outcome.json["stages"][1]
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    assert "layer 2, q_post_rope" in cli("diff", a, b).err
    assert cli("diff", a, a, "--json").json["first_divergence"] is None
    assert (
        cli("diff", a, b, "--atol", 1).code == cli("diff", a, b, "--stages", "embedding").code == 0
    )
    assert cli("diff", a / "lm_head.bin", b / "lm_head.bin").code == 1
    assert cli("diff", a / "lm_head.bin", a / "layer-2/ffn_gate.bin").code == 1


def test_missing_stages_and_empty_folders_never_count_as_equal(tmp_path, cli):
    a = write_folder(tmp_path / "a", {(0, "embedding"): [1], (0, "layer_output"): [1]})
    b = write_folder(tmp_path / "b", {(0, "post_ffn_residual"): [1]})
    first = diff(a, b)["first_divergence"]
    assert (first["stage"], first["status"]) == ("embedding", "missing_in_b")
    assert "missing_in_a" in cli("diff", b, a).out
    (tmp_path / "empty").mkdir()
    outcome = cli("diff", tmp_path / "empty", tmp_path / "empty")
    assert outcome.code == 2
    assert "empty" in outcome.err


def test_memory_stays_flat_at_ten_times_the_size(tmp_path):
    def peak(count):
        folders = [
            write_folder(tmp_path / f"{count}-{n}", {(0, "x"): np.full(count, n, "f4")})
            for n in (1, 2)
        ]
        tracemalloc.start()
        try:
            assert diff(*folders)["stages"][0]["differing"] == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(5_000_000) < 1.1 * peak(500_000)
