import hashlib
import struct
from dataclasses import replace

import jax
import numpy as np
import pytest

from cmfjax.errors import FormatError, InputError
from cmfjax.model import forward, load
from cmfjax.training.strict import build_view, parse_view, validate_view, view_identity, view_logits
from tools.examples.strict_roster import BRANCHES, DOMAIN

TEXT = [10, 11, 12, 13]
VIEW = build_view(DOMAIN, TEXT, 2, masked=[0, 3], branches=BRANCHES)
W = DOMAIN.window


def test_the_topology_of_a_small_row():
    columns = VIEW.columns
    assert columns.source_slots[:8].tolist() == [0, 1, 2, 3, 5, 4, 6, 7]
    assert columns.logical_positions[:17].tolist() == [
        0,
        1,
        2,
        3,
        1,
        0,
        2,
        3,
        2,
        3,
        2,
        3,
        4,
        2,
        3,
        4,
        0,
    ]
    assert columns.kinds[:17].tolist() == [4, 4, 4, 4, 5, 2, 5, 2, *[5] * 8, 0]
    assert columns.parents[:17].tolist() == [
        -1,
        0,
        1,
        2,
        -1,
        4,
        1,
        6,
        1,
        8,
        1,
        10,
        11,
        1,
        13,
        14,
        -2,
    ]
    assert columns.branch_labels[8:16].tolist() == [3, -100, 4, 22, -100, -100, 3, -100]
    assert columns.branch_ids[8:16].tolist() == [0, -1, 1, 1, -1, -1, 2, -1]
    assert columns.retention_labels[:4].tolist() == [-100, 12, 13, -100]


def test_a_mask_is_found_through_its_source_slot():
    assert (VIEW.columns.kinds[5], VIEW.columns.token_ids[5]) == (2, 11)
    validate_view(VIEW, DOMAIN)


@pytest.mark.parametrize("window", [20, 21])
def test_every_field_lies_at_its_offset(window):
    view = build_view(replace(DOMAIN, window=window), TEXT, 2, branches=BRANCHES, prefix_extent=1)
    data, pad = view.to_bytes(), 4 * (window % 2)
    assert len(data) == 264 + 84 * window + pad
    assert data[:32] == b"dlm-new/training-view/v2" + bytes(8)
    assert struct.unpack_from("<11Q", data, 96) == (window, 4, 2, 1, 2, 2, 8, 9, 9, 10, 3)
    starts = [0, 8 * window, 16 * window, *(k * window + pad for k in range(20, 84, 8))]
    for start, column in zip(starts, view.columns, strict=True):
        code = "f" if start == 16 * window else "q"
        assert list(struct.unpack_from(f"<{window}{code}", data, 264 + start)) == column.tolist()
    assert parse_view(data).to_bytes() == data


def test_masks_follow_the_seed_and_the_rate():
    def masks(**changes):
        view = build_view(replace(DOMAIN, **changes), list(range(10, 20)), 2)
        validate_view(view, replace(DOMAIN, **changes))
        return np.flatnonzero(view.columns.mask_labels >= 0).tolist()

    assert masks() == masks() != masks(training_seed="8")
    assert [len(masks(mask_permille=rate)) for rate in (1, 300, 1000)] == [1, 3, 10]


def test_the_logical_identity_is_the_digest_of_a_json_pair():
    names = ("data_manifest_hash", "example_id", "final_split", "tokenizer_hash")
    source = dict(zip((*names, "tokenizer_revision", "mask_policy_hash"), "abcdef", strict=True))
    text = b'["dlm-new/training-view-identity/v1",["a","b","c","d","e","f",7,0,0]]'
    assert view_identity(**source, training_seed=7) == hashlib.sha256(text).digest()


@pytest.mark.parametrize(
    ("offset", "word", "fault"),
    [
        (0, 1, "another schema"),
        (96, 0, "window of 0"),
        (96, 2**63, "where its window needs"),
        (104, 0, "empty source"),
        (104, W + 1, "22 source tokens in a window"),
        (104, 11, "has branches, and no room"),
        (112, 0, "block_size of 0"),
        (120, 5, "prefix_extent beyond"),
        (128, 0, r"answer_start in 1..4, not 0"),
        (128, 5, r"answer_start in 1..4, not 5"),
        (136, 0, "no shared context"),
        (136, 3, "runs past answer_start"),
        (184, 11, "branch 1 does not begin at slot 10"),
        (152, 8, "branch 0 has an empty tail"),
        (160, 10, "does not follow its tail"),
        (168, 9, "empty answer"),
        (248, W + 1, "branch 2 ends beyond the window"),
        (176, 4, "misplaces its answer_start"),
        (264 + 20 * W, 1, "alignment bytes"),
    ],
)
def test_each_layout_rule(offset, word, fault):
    data = bytearray(VIEW.to_bytes())
    struct.pack_into("<Q", data, offset, word)
    with pytest.raises(FormatError, match=fault):
        parse_view(bytes(data))


def test_a_row_cut_inside_its_header():
    with pytest.raises(FormatError, match="fewer than its header"):
        parse_view(VIEW.to_bytes()[:263])


@pytest.mark.parametrize(
    ("column", "index", "value", "fault"),
    [
        ("token_ids", 20, 9, "lacks pad_id"),
        ("token_ids", 4, 9, "lacks mask_id"),
        ("token_ids", 5, 9, "changes a visible token"),
        ("token_ids", 0, 2**40 + 10, "token id out of range"),
        ("ar_labels", 0, -1, "ar_label out of range"),
        ("mask_labels", 4, 9, "mask label that is not its source"),
        ("mask_weights", 4, np.inf, "finite weight"),
        ("mask_weights", 5, 1, "finite weight"),
        *[(name, 6, 3, f"wrong {name}") for name in VIEW.columns._fields[4:]],
    ],
)
def test_each_column_rule(column, index, value, fault):
    view = parse_view(VIEW.to_bytes())
    getattr(view.columns, column)[index] = value
    with pytest.raises(FormatError, match=fault):
        validate_view(view, DOMAIN)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"tokens": [5] * 11}, "needs a window of 22"),
        ({"tokens": [5, -1]}, "cannot be negative"),
        ({"answer_start": 5}, "answer_start must be"),
        ({"masked": [4]}, "masked positions"),
        ({"branches": BRANCHES[:2]}, "no branches or three"),
    ],
)
def test_the_builder_refuses_what_it_cannot_lay_out(changes, fault):
    with pytest.raises(InputError, match=fault):
        build_view(DOMAIN, **{"tokens": TEXT, "answer_start": 2, **changes})


def test_each_slot_gets_the_logits_of_its_own_path_run_alone(genome):
    model = load(genome)
    run = jax.jit(lambda *inputs: forward(model.config, *inputs))
    columns = jax.tree.map(lambda column: column[None], VIEW.columns)
    logits = jax.jit(lambda w, c: view_logits(run, w, c))(model.weights, columns)[0]
    # By slot: the tokens that it sees, and their positions. Token 1 is the mask.
    paths = {
        3: ([10, 11, 12, 13], [0, 1, 2, 3]),
        4: ([11, 1], [1, 0]),
        7: ([10, 11, 12, 1], [0, 1, 2, 3]),
        11: ([10, 11, 21, 4], [0, 1, 2, 3]),
        13: ([10, 11, 23], [0, 1, 2]),
    }
    for slot, path in paths.items():
        tokens, positions = (np.array([part + [0] * (4 - len(part))]) for part in path)
        alone = run(model.weights, tokens, positions, np.tri(4, dtype=bool)[None])
        np.testing.assert_allclose(logits[slot], alone[0, len(path[0]) - 1], atol=1e-4)
