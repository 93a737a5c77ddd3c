from pathlib import Path

import pytest

from cmfjax.errors import InputError
from cmfjax.replay import Plan
from cmfjax.routing.evidence import Evidence
from cmfjax.teach import TeachConfig
from cmfjax.teach.preflight.estimate import repeated_examples
from cmfjax.teach.reading import read_inputs
from cmfjax.teach.work.workspace import open_workspace
from tests.support import tiny

EXAMPLES = tiny.parcel_examples(range(200))


def inputs_of(config):
    return read_inputs(config, config, Evidence({}))


@pytest.mark.parametrize(
    ("flag", "rows", "message"),
    [
        ("--examples", None, "No such file"),
        ("--examples", [*EXAMPLES[:2], {"prompt": "x"}], 'line 3: no "response"'),
        ("--examples", EXAMPLES[:5], "too few examples"),
        (
            "--examples",
            [*EXAMPLES, *({"prompt": chr(0xC0 + n) * 400, "response": "n"} for n in range(60))],
            "rows are too long; shorten",
        ),
        (
            "--examples",
            [{"prompt": f"Ticket {n} is {w}", "response": w} for n in range(90) for w in "ab"],
            "2 different prompts (to train on), and 10 are needed",
        ),
        ("--prompt-column", None, "line 1: no column"),
        ("--gate-examples", tiny.parcel_examples(range(1, 8)), "line 7: the gate prompt"),
        ("--general-gate", [f"why {n}" for n in range(499)], "500 are needed"),
        (
            "--near-miss",
            ["why", EXAMPLES[7]["prompt"]],
            "line 2: this near miss is also an example",
        ),
        ("--near-miss", ["why", "who"], "near misses for the router"),
        (
            "--gate-examples",
            [row | {"system": "s"} for row in EXAMPLES[1:7]],
            "has a system prompt",
        ),
        ("--adapter", None, "adapter_config.json"),
        ("--replace", None, "has no skill"),
        ("--model", None, "neither a model folder nor a hub id"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(
    genome, lesson, tmp_path, cli, flag, rows, message
):
    given = tiny.write_jsonl(tmp_path / "given", rows) if rows else tmp_path / "given"
    (tmp_path / "out").mkdir()
    flags = {
        "--model": genome,
        "--id": "p",
        "--examples": lesson["examples"],
        "--out": tmp_path / "out/p.cmf",
        "--method": "lora",  # a label skill reads rows of any length
    }
    outcome = cli("teach", *(word for pair in (flags | {flag: given}).items() for word in pair))
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err
    assert list((tmp_path / "out").iterdir()) == []


def test_an_existing_output_is_kept(genome, lesson, tmp_path, cli):
    (tmp_path / "p.cmf").write_text("mine")
    outcome = cli(
        "teach",
        "--model",
        genome,
        "--id",
        "p",
        "--examples",
        lesson["examples"],
        "--out",
        tmp_path / "p.cmf",
    )
    assert (outcome.code, (tmp_path / "p.cmf").read_text()) == (2, "mine")
    assert "--force" in outcome.err


def test_missing_sets_are_made_and_built_in_prompts_can_be_excluded(lesson):
    config = TeachConfig(
        model="m", id="p", examples=lesson["examples"], out="o", exclude_general=("money", "Hobbit")
    )
    inputs = inputs_of(config)
    digests = [row.digest for rows in inputs.sets.values() for row in rows]
    assert len(digests) == len(set(digests))
    assert len(inputs.train) + len(inputs.calibration) + len(inputs.gate) == 200
    assert {row.src for row in inputs.excluded} == {"money", "maths", "entertainment"}
    assert "money" not in {row.src for row in inputs.general + inputs.general_gate}


def test_named_columns_leave_the_other_files_as_they_are(lesson, tmp_path):
    rows = tiny.read_jsonl(lesson["examples"])
    table = tmp_path / "tickets.csv"
    table.write_text("Side;Ticket\n" + "".join(f"{r['response']};{r['prompt']}\n" for r in rows))
    named = {"examples": table, "prompt_column": "ticket", "response_column": "side"}
    clean, saved = (
        inputs_of(tiny.teach_config("m", lesson, "o", **changes)).sets for changes in ({}, named)
    )
    for name, expected in clean.items():
        assert [(r.prompt, r.response) for r in saved[name]] == [
            (r.prompt, r.response) for r in expected
        ]


def test_repeats_and_conflicts_are_counted_and_kept(tmp_path):
    again = [EXAMPLES[0], EXAMPLES[0], {"prompt": EXAMPLES[4]["prompt"].lower(), "response": "s"}]
    path = tiny.write_jsonl(tmp_path / "e.jsonl", [*EXAMPLES, *again])
    inputs = inputs_of(TeachConfig(model="m", id="p", examples=path, out="o"))
    assert len(inputs.train) + len(inputs.calibration) + len(inputs.gate) == 203
    assert repeated_examples(inputs.describe()["repeats"]) == (
        "In e.jsonl, rows that repeat another: 2; prompts with conflicting responses: 1 "
        "(lines 5 and 203). Every row is kept."
    )


def test_flags_override_the_file_whose_paths_are_relative_to_it(tmp_path):
    (tmp_path / "c.toml").write_text(
        'model = "a/b"\nid = "p"\nexamples = "e.jsonl"\nsteps = 5\nseed = 2'
    )
    config = TeachConfig.load(tmp_path / "c.toml", {"steps": 9, "seed": None, "out": Path("o.cmf")})
    assert (config.model, config.examples, config.steps, config.seed) == (
        "a/b",
        tmp_path / "e.jsonl",
        9,
        2,
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learning_rat = 1", "did you mean 'learning_rate'"),
        ('steps = "many"', "steps must be a valid integer"),
        ("steps = 0", "at least 1"),
        ("learning_rate = nan", "finite"),
        ("steps = ", "not valid TOML"),
    ],
)
def test_bad_settings(tmp_path, line, message):
    (tmp_path / "c.toml").write_text(line)
    with pytest.raises(InputError, match=message):
        TeachConfig.load(
            tmp_path / "c.toml", {"model": "m", "id": "p", "examples": "e", "out": "o"}
        )


@pytest.mark.parametrize("skill_id", ["backbone", "a.b", "../a", ""])
def test_bad_ids(skill_id):
    with pytest.raises(InputError, match="cannot be used"):
        TeachConfig(model="m", id=skill_id, examples="e", out="o")


def test_shipped_configs_load():
    files = sorted((Path(__file__).parents[2] / "configs").glob("teach-*.toml"))
    assert [TeachConfig.load(path, {}).id for path in files] == [
        "banking",
        "bicycle",
        "calls",
        "restaurants",
        "calls",
        "weather",
    ]


def test_a_work_folder_is_reused_only_for_the_same_inputs(tmp_path):
    results, plan = [], Plan.from_json({"nodes": ["only"]})
    for attempt, identity in enumerate("aab"):
        with pytest.raises(KeyboardInterrupt), open_workspace(tmp_path / "w", identity) as work:
            results.append(work.run(plan, {"only": lambda _, attempt=attempt: attempt})["only"])
            raise KeyboardInterrupt
    assert results == [0, 0, 2]


def test_a_users_folder_is_never_taken_for_a_work_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="in the way"), open_workspace(tmp_path, "a"):
        pass
    assert (tmp_path / "notes.txt").exists()
