"""Files that version 0.1.0 wrote must keep opening. Never rewrite the archive: add another."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

from cmfjax import cmf, gates, replay
from cmfjax.gates.dumps import index_records, read_logits
from cmfjax.replay import loop
from cmfjax.routing import Lanes
from cmfjax.routing.evidence import Evidence
from cmfjax.teach import replay_training
from cmfjax.teach.report.provenance import gate_uses
from cmfjax.training import Guard, ModelAnchors, restore_checkpoint, strict
from tools.examples import strict_roster


@pytest.fixture(autouse=True)
def among_the_stored_files(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("stored-0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def test_a_taught_model_routes_and_answers(cli):
    assert cli("verify", "parcels.cmf").code == 0
    assert cli("genome-verify", "base.cmf", "parcels.cmf").code == 0
    own, other = Lanes("parcels.cmf").run(["PARCEL #0003 >> SOUTH SOUTH", "Who wrote Hamlet?"], 4)
    assert (own.decision.target, own.text, other.decision.target) == ("parcels", "s", "backbone")


@pytest.mark.parametrize(
    ("route", "prompt", "text"),
    [
        ("plants", "balsam fir", "A conifer of the north. It is tall."),
        ("adapter", "Hi", "RzE"),
        ("backbone", "Hi", "\\C"),
    ],
)
def test_a_table_and_an_adapter(cli, route, prompt, text):
    ran = cli("run", "records.cmf", "-p", prompt, "--route", route, "--greedy", "-n", 4, "--json")
    assert ran.json[0]["text"].startswith(text)


def test_the_sidecar_gates_the_skill_again(cli):
    kept = Evidence.of(cmf.open("parcels.cmf")).classes["parcels"]
    assert (len(kept.gate_rows), kept.phi.shape[1]) == (40, 32)
    fit = ("--skill-prompts", "examples.jsonl", "--general-prompts", "general.jsonl")
    assert cli("route-fit", "parcels.cmf", "--id", "parcels", *fit).code == 0
    assert cmf.open("parcels.cmf").skill("parcels")["status"] == "stale_regate"
    assert cli("regate", "parcels.cmf").code == 0
    assert cmf.open("parcels.cmf").skill("parcels")["status"] == "active"


def test_a_report_counts_as_a_use_of_its_gate_sets():
    measured = read_json("parcels.report.json")
    measured["gates"]["g3_recall"]["judged_candidates"] = ["a later candidate"]
    assert gate_uses(measured, Path())["gate"]["uses"] == 2


def test_an_audit_report_keeps_its_keys():
    compare_audits("parcels.cmf")


def compare_audits(model):
    stored = read_json("audit.json")
    fresh = gates.audit(model, "base.cmf", "general_gate.jsonl")
    assert stored["version"] == fresh["version"]
    assert stored.keys() <= fresh.keys()
    assert stored["checks"][0].keys() <= fresh["checks"][0].keys()


def test_a_logit_dump(cli):
    compare_dumps(cli, "parcels.cmf", 2)


def compare_dumps(cli, model, prompts):
    assert cli("logits-compare", "logits.bin", "logits.bin").json["bit_identical"] == prompts
    again = ("--prompts-jsonl", "prompts.jsonl", "--out", "again.bin", "--tokens", 1)
    assert cli("dump-logits", model, *again).code == 0
    stored, fresh = (
        [read_logits(dump, record) for record in index_records(dump)]
        for dump in ("logits.bin", "again.bin")
    )
    assert len(stored) == prompts
    np.testing.assert_allclose(stored, fresh, atol=1e-3)


def test_a_trace(cli):
    stages = ("--save-tensor", "embedding,lm_head", "--save-tensor-dir", "again")
    assert cli("trace", "base.cmf", "-p", "Hi", "--raw", *stages).code == 0
    compared = cli("diff", "trace", "again", "--atol", 1e-3, "--json")
    assert (compared.code, len(compared.json["stages"])) == (0, 2)


def test_a_journal_resumes():
    [run] = replay.load("orders.sqlite").runs
    assert replay.verify(run).verified
    tools = {"quote": lambda _: 1 / 0, "approve": replay.Ask(), "pay": lambda c: c["price"]}
    runner, plan = replay.Runner("orders.sqlite", tools), run.env.plan
    [ask] = runner.run(plan, "order-1", {"items": 3}).asks
    runner.respond(ask, {"ok": True})
    assert runner.run(plan, "order-1", {"items": 3}).context["pay"] == 12
    assert replay.verify(replay.load("orders.sqlite").runs[0]).verified
    with closing(sqlite3.connect("orders.sqlite")) as journal:
        assert journal.execute("PRAGMA user_version").fetchall() == [(2,)]


def test_imported_runs():
    [run] = replay.load("runs.json").runs
    assert replay.verify(run).verified


def test_a_digest_tape():
    tape, first = loop.Tape.load("tape.json"), {"w": jnp.zeros(3)}
    verdict = loop.verify(lambda state, x: {"w": state["w"] + x}, first, [1.0, 2.0, 3.0], tape)
    assert verdict.status == "verified"


def test_a_kept_work_folder():
    verdict = replay_training("parcels.cmf.work")
    # Another processor or JAX may round differently. Of the first state, only this is computed.
    rounded = (
        ("accepted_features", "current.", "accepted.") if verdict.step else "accepted_features"
    )
    assert [leaf for leaf in verdict.leaves if not leaf.startswith(rounded)] == []


def test_a_training_view():
    stored = Path("view.bin").read_bytes()
    built = strict.build_view(
        strict_roster.DOMAIN, range(10, 16), 3, branches=strict_roster.BRANCHES
    )
    assert strict.parse_view(stored).to_bytes() == stored == built.to_bytes()


def test_a_checkpoint_of_the_guard():
    guard = Guard(optax.adam(0.01), ModelAnchors(lambda w, x: x @ w, jnp.eye(3), jnp.arange(3)))
    like = {"guard": guard.init(jnp.eye(3)), "key": jax.random.key(0)}
    restored = restore_checkpoint("checkpoint", like)
    assert (restored["guard"].step, restored["key"]) == (1, jax.random.key(7))
    np.testing.assert_allclose(restored["guard"].params, np.eye(3) - 0.01, atol=1e-6)


def test_a_checkpoint_of_version_1_loses_its_nan_and_continues():
    guard = Guard(optax.adam(0.01), ModelAnchors(lambda w, x: x @ w, jnp.eye(3), jnp.arange(3)))
    like = jax.eval_shape(lambda: {"guard": guard.init(jnp.eye(3)), "key": jax.random.key(0)})
    state = restore_checkpoint("checkpoint", like)["guard"]
    np.testing.assert_array_equal(state.worst, guard.init(jnp.eye(3)).worst)
    with jax.debug_nans():
        state, report = jax.jit(guard.update)(state, jnp.ones((3, 3)), 1.0, True)
    assert (state.step, report.verdict.retention) == (2, 0)
    np.testing.assert_allclose(state.accepted.params, np.eye(3) - 0.02, atol=1e-5)


@pytest.mark.parametrize("held_as", [np.float32, np.uint32])
def test_a_guard_that_flax_serialised_keeps_what_it_had_measured(held_as):
    guard = Guard(optax.sgd(0.1))
    stored = serialization.to_state_dict(like := guard.init(jnp.ones(2)))
    stored["worst"] = np.float32([np.nan, np.nan, np.nan, 7]).view(held_as)
    state = serialization.from_bytes(like, serialization.msgpack_serialize(stored))
    assert np.isfinite(state.worst).all() and guard.suggest_bounds(state, 2).spike == 14
