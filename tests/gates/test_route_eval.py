import pytest

from cmfjax import cmf
from cmfjax._numeric.stats import upper95
from cmfjax.data import Row
from cmfjax.gates.checks.route_eval import summarise
from cmfjax.routing import Decision
from cmfjax.routing.descriptors import Descriptor, skills_hash
from tests.support import tiny


def summary(expect, targets, vacuous=None):
    rows = [
        Row(f"prompt {chr(0x4E00 + i)}", lang="en" if i % 2 else "ru") for i in range(len(targets))
    ]
    return summarise(expect, rows, [Decision(target, "") for target in targets], vacuous)


@pytest.mark.parametrize(
    ("k", "n", "bound"),
    [(0, 500, 1 - 0.025 ** (1 / 500)), (1, 500, 0.011092), (5, 10, 0.812914), (3, 3, 1), (0, 0, 1)],
)
def test_clopper_pearson(k, n, bound):
    assert upper95(k, n) == pytest.approx(bound, abs=1e-6)


@pytest.mark.parametrize(
    ("accepts", "n", "verdict"), [(3, 500, True), (4, 500, False), (0, 499, False)]
)
def test_the_false_accept_gate(accepts, n, verdict):
    report = summary("backbone", ["herbs"] * accepts + [None] * (n - accepts))
    assert (report["gate"]["pass"], report["errors"], report["gate"]["n_ok"]) == (
        verdict,
        accepts,
        n >= 500,
    )
    assert report["per_lang"]["en"]["errors"] == accepts // 2


@pytest.mark.parametrize(("hits", "verdict"), [(9, True), (8, False)])
def test_the_recall_gate(hits, verdict):
    report = summary("herbs", ["herbs"] * hits + ["other"] * (10 - hits))
    assert (report["gate"]["pass"], report["in_scope_recall"], report["false_accept"]) == (
        verdict,
        hits / 10,
        None,
    )


def test_a_vacuous_run_fails_whatever_it_counts():
    report = summary("backbone", [None] * 500, "no routable skill")
    assert (report["status"], report["errors"], report["gate"]["pass"]) == ("vacuous", 0, False)


def test_a_skill_named_backbone_is_not_the_backbone():
    assert summary("backbone", ["backbone", None])["errors"] == 1


def test_repeating_a_prompt_does_not_reach_the_minimum():
    report = summarise("backbone", [Row("hi")] * 500, [Decision(None, "")] * 500)
    assert (report["n"], report["duplicates"], report["gate"]["pass"]) == (1, 499, False)


@pytest.mark.parametrize("targets", [(None, "herbs"), ("herbs", None)])
def test_of_two_spellings_the_wrong_one_counts(targets):
    report = summarise("backbone", [Row("hi"), Row("HI")], [Decision(t, "") for t in targets])
    assert (report["n"], report["errors"]) == (1, 1)


def evaluate(cli, model, prompts, *flags):
    return cli("route-eval", model, "--prompts-jsonl", prompts, "--expect", "backbone", *flags)


def test_a_planted_skill_prompt_is_shown_with_its_line_and_score(taught, lesson, tmp_path, cli):
    rows = tiny.read_jsonl(lesson["general_gate"])
    rows.insert(41, tiny.parcel_examples([502])[0])
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", rows)
    report = evaluate(cli, taught.path, prompts, "--json").json
    [planted] = [row for row in report["misrouted"] if "PARCEL" in row["prompt"]]
    assert (planted["line"], planted["target"]) == (42, "parcels")
    assert (
        f"line 42: to parcels, score {planted['score']:.4f}"
        in evaluate(cli, taught.path, prompts).out
    )


def test_a_router_that_accepts_everything_fails(taught, lesson, tmp_path, cli):
    def accept_everything(header):
        base = Descriptor.from_json(header["router"]["base"], tiny.HIDDEN)
        header["router"]["base"] = Descriptor(base.mean + 9, base.basis).to_json(
            header["router"]["phi"]["layer"]
        )
        header["router"]["skills_hash"] = f"{skills_hash(header):016x}"
        header["routing"]["novelty_theta"] = 1.0

    path = taught.copy_to(tmp_path)
    cmf.update_header(path, accept_everything)
    outcome = evaluate(cli, path, lesson["general_gate"], "--json")
    assert (outcome.code, outcome.json["false_accept"], outcome.json["gate"]["pass"]) == (
        1,
        1.0,
        False,
    )


def test_a_file_without_a_router_is_vacuous(genome, lesson, cli):
    outcome = evaluate(cli, genome, lesson["general_gate"], "--json")
    assert (outcome.code, outcome.json["status"]) == (1, "vacuous")


@pytest.mark.parametrize("used", ["examples", "general"])
def test_one_reused_prompt_is_refused_by_its_line(taught, lesson, tmp_path, cli, used):
    respelled = tiny.read_jsonl(lesson[used])[7]["prompt"].swapcase() + " !"
    outcome = evaluate(
        cli, taught.path, tiny.write_jsonl(tmp_path / "p.jsonl", ["brand new", respelled])
    )
    assert outcome.code == 2
    assert "p.jsonl line 2" in outcome.err


def test_without_its_sidecar_a_file_still_refuses_the_calibration_set(
    taught, lesson, tmp_path, cli
):
    path = taught.copy_to(tmp_path)
    [sidecar] = tmp_path.glob("*.evidence.npz")
    sidecar.write_bytes(sidecar.read_bytes() + b"x")
    assert "changed or damaged" in evaluate(cli, path, lesson["general_gate"]).err
    sidecar.unlink()
    assert "calibration set" in evaluate(cli, path, lesson["general"]).err
    outcome = evaluate(cli, path, lesson["general_gate"])
    assert outcome.code == 0
    assert "no evidence sidecar" in outcome.err
