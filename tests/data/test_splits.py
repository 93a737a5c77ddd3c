from collections import Counter

import pytest

from cmfjax.data import Row, builtin, read_examples, read_prompts
from cmfjax.data.rows import distinct, normalise
from cmfjax.data.splits import split


def test_splits_are_stable_as_data_grows_and_keep_spellings_together():
    rows = [Row(f"question {n}") for n in range(2000)]
    small, large = (split(part, {"gate": 0.2}, "train") for part in (rows[:500], rows))
    assert small["gate"] == large["gate"][: len(small["gate"])]
    assert 350 < len(large["gate"]) < 450
    respelled = [Row(f" {row.prompt.upper()}? ") for row in large["gate"]]
    assert split(respelled, {"gate": 0.2}, "train")["train"] == []


def test_each_part_gets_its_own_share():
    parts = split([Row(f"question {n}") for n in range(4000)], {"a": 0.1, "b": 0.15}, "rest")
    shares = {name: len(rows) / 4000 for name, rows in parts.items()}
    assert shares == pytest.approx({"a": 0.1, "b": 0.15, "rest": 0.75}, abs=0.02)


@pytest.mark.parametrize(("a", "b"), [("2-2", "2*2"), ("1.5", "15"), ("???", "!!!")])
def test_punctuation_that_carries_meaning_is_kept(a, b):
    assert normalise(a) != normalise(b)


def test_built_in_prompts_are_many_and_varied():
    rows = builtin.general_prompts()
    assert len(distinct(rows)) == len(rows) >= 1700
    assert len({row.lang for row in rows}) >= 20
    assert len({row.src for row in rows}) >= 30
    openings = Counter(" ".join(normalise(row.prompt).split()[:3]) for row in rows)
    assert max(openings.values()) < 0.07 * len(rows)
    assert len(builtin.general_splits()["gate"]) >= 600
    assert len({row.response for row in read_examples(builtin.BICYCLE)}) == 6


def test_built_in_prompts_are_not_the_public_calibration_prompts(shared):
    public = {row.digest for row in read_prompts(shared / "prompts/general.calibration.jsonl")}
    assert [row.prompt for row in builtin.general_prompts() if row.digest in public] == []
