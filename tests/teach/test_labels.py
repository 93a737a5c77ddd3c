"""Label skills, from examples to a taught file, its gates and its life."""

import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.cmf.encoder import PREFIX
from cmfjax.data import Row, read_examples
from cmfjax.errors import FormatError, InputError, UnsupportedError
from cmfjax.gates import audit, genome_verify, quality_eval
from cmfjax.model.encoder.network import meaning
from cmfjax.model.encoder.reading import Reader
from cmfjax.model.loading import Loader
from cmfjax.routing import Lanes, RoutedModel
from cmfjax.skills.labels import tuning
from cmfjax.teach import teach
from tests.support import tiny

PARCEL, QUESTION = tiny.parcel(503), "Who wrote Hamlet?"
ASKED = [*map(tiny.parcel, range(500, 520))]


def taught_on(rows, model, lesson, folder, **changes):
    """`rows(numbers)` gives the examples."""
    numbers = {"examples": range(0, 1400, 7), "gate_examples": range(3, 423, 7)}
    files = {k: tiny.write_jsonl(folder / f"{k}.jsonl", rows(n)) for k, n in numbers.items()}
    return teach(tiny.label_config(model, lesson | files, folder / "new.cmf", **changes))


def test_auto_picks_labels_and_every_answer_has_its_confidence(labelled, cli):
    report = labelled.report
    assert (report["status"], report["method"]["name"]) == ("active", "labels")
    assert "TF-IDF with logistic regression scores" in Path(report["reports"][0]).read_text("utf-8")
    [reply] = cli("run", labelled.path, "-p", PARCEL, "--json").json
    assert (reply["text"], reply["target"], reply["runners_up"][0]["label"]) == (
        "s",
        "parcels",
        "n",
    )
    assert reply["confidence"] + reply["runners_up"][0]["confidence"] == pytest.approx(1)
    lanes = Lanes(labelled.path)
    assert lanes.decide([PARCEL])[0].choice == lanes.decide(["hi", PARCEL], "parcels")[1].choice
    assert (
        "nothing to merge" in cli("export", labelled.path, "--skill", "parcels", "--out", "x").err
    )
    assert "router   reads the encoder" in cli("info", labelled.path).out


def test_the_file_labels_alone_and_without_its_backbone(labelled, tmp_path, monkeypatch):
    monkeypatch.setattr(Loader, "load", lambda *_: pytest.fail("the backbone was loaded"))
    lanes = Lanes(shutil.copy(labelled.path, tmp_path), otherwise="Ask a person.")
    assert [reply.text for reply in lanes.run([PARCEL, QUESTION])] == ["s", "Ask a person."]
    with pytest.raises(InputError, match="131073 characters; the limit is 131072"):
        lanes.decide(["a" * 131_073])


def test_a_changed_encoder_fails_g1_and_voids_the_stored_gates(labelled, genome, lesson, tmp_path):
    path, file = Path(shutil.copy(labelled.path, tmp_path)), cmf.open(labelled.path)
    with path.open("r+b") as stream:
        stream.seek(file.parts[0].envelope.data.offset + file.tensors[f"{PREFIX}words"].offset)
        stream.write(b"\1")
    assert not genome_verify(labelled.path, path)["pass"]
    checks = audit(path, genome, lesson["general_gate"])["checks"]
    assert [c["name"] for c in checks if c["status"] == "fail"] == ["hashes", "stored_gates"]


def test_without_an_encoder_it_reads_the_backbone(genome, lesson, tmp_path):
    report = teach(tiny.label_config(genome, lesson, tmp_path / "p.cmf", encoder="none"))
    assert (report["status"], "encoder" in cmf.open(report["out"]).header) == ("active", False)
    assert Lanes(report["out"]).run([PARCEL])[0].text == "s"


def test_an_encoder_that_cannot_be_had_names_the_way_out(genome, lesson, tmp_path, monkeypatch):
    monkeypatch.setattr("cmfjax.model.encoder.choosing.ENGLISH", "missing")
    with pytest.raises(InputError, match="pass --encoder none"):
        teach(tiny.label_config(genome, lesson, tmp_path / "p.cmf"))


def test_skills_that_a_release_stored_answer_as_before_beside_a_new_one(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "promises" / "stored-0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    lesson = {name: tmp_path / f"{name}.jsonl" for name in ("general", "general_gate")}
    old = tmp_path / "labels.cmf"
    report = taught_on(tiny.weather_examples, old, lesson, tmp_path, id="weather")
    assert report["skills"] == {"parcels": "active", "weather": "active"}
    assert "The router reads the backbone" in " ".join(report["preflight"]["lines"])
    before, after = (Lanes(path).decide(ASKED) for path in (old, report["out"]))
    assert [d.choice for d in before] == [d.choice for d in after]


def test_a_lora_skill_shares_the_encoder_and_routes_under_jit(labelled, lesson, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "w.jsonl", tiny.weather_examples(range(200)))
    changes = {"id": "weather", "method": "lora", "examples": rows, "gate_examples": None}
    report = teach(tiny.teach_config(labelled.path, lesson, tmp_path / "w.cmf", **changes))
    assert report["skills"] == {"parcels": "active", "weather": "active"}
    lanes, texts = Lanes(report["out"]), [tiny.weather(998), QUESTION * 12, PARCEL, ""]
    assert [e["event"] for e in lanes.file.header["lineage"]].count("encoder_added") == 1
    routed, decisions = RoutedModel.of(lanes), lanes.decide(texts)
    tokens, mask = routed.encode(texts)
    with jax.numpy_dtype_promotion("strict"):
        decided, logits = jax.jit(RoutedModel.__call__)(routed, tokens, mask)
    targets = [routed.names[row] for row in decided.scores.target]
    assert (
        targets == [d.target for d in decisions] == ["weather", "backbone", "parcels", "backbone"]
    )
    np.testing.assert_allclose(decided.phi, lanes.phi(texts), atol=2e-6)
    for index, expected in lanes.logits(texts, decisions, 0):
        np.testing.assert_allclose(logits[index], expected[0], atol=1e-4)
    mapped = jax.vmap(routed.route)(tokens[:, None], mask[:, None])
    shapes = jax.export.symbolic_args_specs((tokens, mask), "b, ...")
    exported = jax.export.export(jax.jit(routed.route))(*shapes).call(tokens[:3], mask[:3])
    assert mapped.lane[:3, 0].tolist() == exported.lane.tolist() == decided.lane[:3].tolist()
    with pytest.raises(InputError, match="make them with `encode`"):
        routed.route(tokens[:, 0], mask)


def test_a_label_at_the_end_of_a_message_longer_than_the_backbones_context(
    genome, lesson, tmp_path
):
    def rows(numbers):
        filler = " ".join(["PARCEL >> BARRELS >> ZIPPERS"] * 110)
        return [
            row | {"prompt": f"{filler} {row['prompt']}"} for row in tiny.parcel_examples(numbers)
        ]

    report = taught_on(rows, genome, lesson, tmp_path)
    assert len(Lanes(genome).frame.encode_plain(rows([0])[0]["prompt"])) > 512
    assert (report["status"], report["gates"]["quality"]["skill"]["rate"]) == ("active", 1)


def test_a_request_inside_a_long_email_and_not_inside_another_request(labelled):
    chatter = " ".join(["We moved house in the spring.", "It rained the whole time."] * 12)
    email = f"Dear colleagues,\n\n{chatter}\n\n{{}}\n\n{chatter}\n\nBest regards,"
    lanes = Lanes(labelled.path)
    found = lanes.decide([email.format(text) for text in ASKED])
    right = [d.choice.label == "ns"[n % 2] for n, d in enumerate(found) if d.skill]
    assert all(right) and len(right) >= 16
    quoted = ["Translate this into French:\n\n" + email.format(text) for text in ASKED]
    assert not any(d.skill for d in lanes.decide([*quoted, email.format("That is all")]))


def test_spellings_several_labels_and_wrong_rows(genome, lesson, tmp_path, cli):
    def rows(numbers):
        found = []
        for number in numbers:
            side, fragile = ("North", "South")[number % 2], number % 3 == 0
            side = (side, side, side.upper(), f"{side.lower()} ", side)[number % 5]
            labels = [side, "fragile"][:: 1 if number % 4 else -1] if fragile else [side]
            prompt = tiny.parcel(number) + " !! GLASS GLASS" * fragile
            found.append(
                {"prompt": prompt, "response": "South" if number == 28 else "; ".join(labels)}
            )
        return found

    report = taught_on(rows, genome, lesson, tmp_path)
    said = " ".join(report["preflight"]["lines"])
    assert "'North' for 'NORTH', 'north'" in said and "several of the 3 labels" in said
    assert (report["status"], report["gates"]["quality"]["skill"]["rate"]) == ("active", 1)
    assert {row["name"] for row in report["gates"]["quality"]["by_label"]} == {
        "North",
        "South",
        "fragile",
    }
    assert [(r["line"], r["likelier"]) for r in report["head"]["mislabelled"]] == [(5, "North")]
    assert "probably mislabelled: 1" in Path(report["reports"][0]).read_text("utf-8")
    asked = tiny.write_jsonl(tmp_path / "asked.jsonl", [f"{PARCEL} !! GLASS GLASS"])
    [found] = cli("classify", report["out"], "--input", asked, "--always", "--json").json
    assert (found["label"], found["labels"]) == ("South; fragile", ["South", "fragile"])


def test_the_head_and_not_the_router_learns_near_misses(genome, lesson, tmp_path):
    near = [tiny.parcel(n).partition(">>")[0] + "<< LOST LOST" for n in range(60)]
    path = tiny.write_jsonl(tmp_path / "near.jsonl", near)
    report = teach(tiny.label_config(genome, lesson, tmp_path / "p.cmf", near_miss=path))
    file, held_out = cmf.open(report["out"]), report["near_misses"]
    assert file.skill("parcels")["labels"]["near_misses"] + held_out["n"] == 60
    assert (held_out["count"], file.header["router"]["measured"]["n_near_miss"]) == (0, 0)


def test_a_skill_in_doubt_declines_and_the_audit_sees_the_lost_recall(
    labelled, genome, lesson, tmp_path
):
    path = shutil.copy(labelled.path, tmp_path)
    cmf.update_header(path, lambda header: header["skills"][0]["labels"].update(min_similarity=1e6))
    lanes = Lanes(path)
    [reply] = lanes.run([PARCEL], 4)
    assert reply.decision.reason == "parcels declined: it is far from every label"
    assert reply.text == Lanes(genome).run([PARCEL], 4)[0].text
    assert lanes.run([PARCEL], route="parcels")[0].text == "s"
    checks = audit(path, genome, lesson["general_gate"], {"parcels": lesson["gate_examples"]})
    failed = [c["name"] for c in checks["checks"] if c["status"] == "fail"]
    assert failed == ["stored_gates", "g3_recall", "quality"]


def test_the_gate_fails_a_head_that_is_less_precise_than_asked(labelled, lesson):
    rows = read_examples(lesson["gate_examples"])
    noisy = [Row(row.prompt, "ns"[row.response == "n"]) for row in rows[:6]] + rows[6:]
    assert quality_eval(Lanes(labelled.path), noisy, "parcels")["failures"] == ["precision"]


def test_the_gate_fails_a_label_that_never_comes_and_a_head_worse_than_tfidf(
    labelled, lesson, tmp_path, cli
):
    def marked(numbers, label):
        rows = tiny.parcel_examples(numbers)
        return [
            {"prompt": row["prompt"] + " ZZ", "response": label or row["response"]} for row in rows
        ]

    path = shutil.copy(labelled.path, tmp_path)
    cmf.update_header(path, lambda header: header["skills"][0]["labels"].update(min_precision=None))
    sound = tiny.parcel_examples(range(2001, 2121))
    gate = tiny.write_jsonl(tmp_path / "gate.jsonl", sound + marked(range(3001, 3015), "refund"))
    known = tiny.read_jsonl(lesson["examples"]) + [
        {"prompt": f"{tiny.parcel(n)} ZZ", "response": "refund"} for n in range(4001, 4061)
    ]
    asked = ("quality-eval", path, "--id", "parcels", "--examples", gate)
    alone = cli(*asked)
    assert (alone.code, alone.json["failures"], alone.json["routed"]["rate"] > 0.85) == (
        1,
        ["label"],
        True,
    )
    assert "the label 'refund' (0 of 14 right)" in alone.err
    beside = cli(*asked, "--train-examples", tiny.write_jsonl(tmp_path / "known.jsonl", known)).json
    assert beside["failures"] == ["label", "tfidf"]
    assert {(c["expected"], c["answer"]) for c in beside["confusions"]} == {
        ("refund", "n"),
        ("refund", "s"),
    }


def test_tuning_changes_its_own_skill_and_no_other(labelled, lesson, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_LEAST_STEPS", 40)
    settings = {"id": "weather", "tune_encoder": True}
    report = taught_on(
        tiny.weather_examples, labelled.path, lesson, tmp_path, **settings, tuning_rate=1e-2
    )
    assert report["skills"] == {"parcels": "active", "weather": "active"}
    assert report["head"]["accuracy"]["n"] == report["data"]["sets"]["calibration"]["rows"]
    before, lanes = Lanes(labelled.path), Lanes(report["out"])
    assert [d.choice for d in before.decide(ASKED)] == [d.choice for d in lanes.decide(ASKED)]
    texts = [*map(tiny.weather, range(900, 940))]
    frozen, tuned = np.split(lanes.labels("weather").inputs(texts, {-1: lanes.phi(texts)})[0], 2, 1)
    np.testing.assert_array_equal(frozen, meaning(before.phi(texts)))
    apart = [np.linalg.norm(x[::2].mean(0) - x[1::2].mean(0)) for x in (frozen, tuned)]
    assert apart[1] > 1.3 * apart[0]

    (tmp_path / "new.cmf").unlink()
    wild = taught_on(
        tiny.weather_examples, labelled.path, lesson, tmp_path, **settings, tuning_rate=1e30
    )
    assert (wild["status"], wild["out"], wild["verdicts"][0]["gate"]) == ("refused", None, "Guard")


def test_a_dry_run_scores_and_writes_nothing(genome, lesson, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    asked = ("teach", "--model", genome, "--dry-run", "--general-gate", lesson["general_gate"])
    asked += ("--general", lesson["general"], "--examples")
    found = cli(*asked, lesson["examples"], "--json").json
    scores = found["cross_validation"]
    assert (found["method"]["name"], scores["score"]["rate"]) == ("labels", 1)
    assert scores["baselines"]["commonest"]["rate"] < 0.6 < scores["baselines"]["tfidf"]["rate"]
    assert scores["rows"] == 200 - found["data"]["sets"]["gate"]["rows"]
    assert not [*tmp_path.iterdir()]
    rng = np.random.default_rng(0)
    noise = [{"prompt": tiny.parcel(n), "response": rng.choice([*"ab"])} for n in range(300)]
    found = cli(*asked, tiny.write_jsonl(Path("noise.jsonl"), noise), "--json").json
    assert found["cross_validation"]["score"]["rate"] < 0.62
    said = cli(*asked, lesson["examples"], "--method", "lora").out
    assert "Expect about" in said and "unknown until it is trained; the commonest answer" in said


def test_a_replacement_runs_no_known_prompt_again_and_rolls_back(
    labelled, lesson, tmp_path, monkeypatch, cli
):
    def counted(reader, texts, *rest, read=Reader.read):
        fitted_on.extend(texts if reader.step_tokens > 16 else ())
        return read(reader, texts, *rest)

    fitted_on, out = [], tmp_path / "p.cmf"
    monkeypatch.setattr(Reader, "read", counted)
    config = tiny.label_config(labelled.path, lesson, out, replace="parcels")
    report = teach(config, cache=labelled.path.with_name("cache"))
    assert (report["skills"], fitted_on) == ({"parcels": "retired", "parcels-v2": "active"}, [])
    assert cli("rollback", out, "--id", "parcels").code == 0
    assert Lanes(out).run([PARCEL])[0].decision.target == "parcels"


@pytest.mark.parametrize(
    ("change", "error"),
    [({"version": 3}, UnsupportedError), ({"names": ["a", "b", "c"]}, FormatError)],
)
def test_a_record_that_cannot_be_read_rightly_is_refused(labelled, tmp_path, change, error):
    path = shutil.copy(labelled.path, tmp_path)
    with pytest.raises(error):
        cmf.update_header(path, lambda header: header["skills"][0]["labels"].update(change))
