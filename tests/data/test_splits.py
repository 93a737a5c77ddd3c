import random
from collections import Counter

import pytest

from cmfjax.data import Row, builtin, read_examples, read_prompts
from cmfjax.data.families import families, near_copies
from cmfjax.data.rows import distinct, normalise
from cmfjax.data.splits import split

SHARES = {"gate": 0.15, "calibration": 0.1}
BICYCLE = read_examples(builtin.BICYCLE)


def codes(count, labels="a"):
    rng = random.Random(0)
    return [Row("".join(rng.choices("qrstuvwxyz", k=9)), rng.choice(labels)) for _ in range(count)]


@pytest.mark.parametrize(
    "key", [lambda r: r.digest, lambda r: r.digest[::-1], lambda r: r.response]
)
def test_each_part_gets_its_share_of_each_answer_however_the_file_was_sampled(key):
    rows = sorted(codes(4000, "aaaaaabbbc"), key=key)[:400]
    parts, whole = split(rows, SHARES, "train"), Counter(row.response for row in rows)
    assert [*map(len, parts.values())] == [60, 40, 300]
    for name, share in SHARES.items():
        counts = Counter(row.response for row in parts[name])
        assert counts == pytest.approx({k: share * n for k, n in whole.items()}, abs=1.5)
    assert {*split(rows[::-1], SHARES, "train")["gate"]} == {*parts["gate"]}


@pytest.mark.parametrize("form", ["{} {}", "{} (ticket AB{}-7)", "{1}. {0}", " {} #{}?? "])
def test_near_copies_stay_in_one_part(form):
    rows = [
        Row(form.format(r.prompt, n), "ab"[n % 2], line=r.line) for r in BICYCLE for n in range(4)
    ]
    parts = split(rows, SHARES, "train")
    assert sum(len({row.line for row in part}) for part in parts.values()) == len(BICYCLE)
    assert [*map(len, parts.values())] == pytest.approx([180, 120, 900], abs=4)


def test_every_label_stays_in_training():
    rows = codes(300, "ab") + [Row(f"rare {w}", w[0]) for w in ("cat", "cow", "dog", "eel", "elk")]
    assert {row.response for row in split(rows, {"gate": 0.9}, "train")["train"]} == {*"abcde"}


def test_a_file_that_grows_keeps_its_gate_and_gates_on_nothing_that_was_taught():
    rows = codes(1000, "abc")
    before = {k: {r.digest for r in v} for k, v in split(rows[:400], SHARES, "train").items()}
    used = before["train"] | before["calibration"]
    gate = {row.digest for row in split(rows, SHARES, "train", before["gate"], used)["gate"]}
    assert len(gate) == 150 and gate > before["gate"] and gate.isdisjoint(used)


def test_a_shared_instruction_makes_no_family():
    framed = [Row(f"{' '.join(r.prompt for r in BICYCLE[:9])} {row.prompt}") for row in codes(50)]
    assert len(families(framed)) == 50


def test_near_copies_are_those_that_comparing_every_pair_finds():
    rng, expected = random.Random(0), {}
    sets = [{*rng.sample("abcdefghijkl", rng.randrange(1, 12))} for _ in range(400)]
    for index, words in enumerate(sets):
        alike = (i for i in expected if len(words & sets[i]) >= 0.8 * len(words | sets[i]))
        expected.setdefault(next(alike, index), []).append(index)
    assert near_copies([Row(" ".join(words)) for words in sets]) == [*expected.values()]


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
