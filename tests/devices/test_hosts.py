"""`teach` on two hosts, and the options that spread a command over devices."""

import json
from pathlib import Path

import numpy as np
import pytest

from cmfjax.routing import Lanes
from tests.support import teach_worker, tiny
from tests.support.workers import loopback_port, run_workers


@pytest.fixture(scope="module")
def hosts(genome, lesson, tmp_path_factory):
    """What each of the two found."""
    settings = tiny.SETTINGS | lesson | {"model": genome, "id": "parcels"}
    config = tmp_path_factory.mktemp("config") / "teach.toml"
    config.write_text("".join(f"{k} = {json.dumps(v, default=str)}\n" for k, v in settings.items()))
    out, port = tmp_path_factory.mktemp("hosts") / "parcels.cmf", loopback_port()
    return run_workers(teach_worker, *([config, out, port, rank] for rank in (0, 1)))


@pytest.mark.devices
def test_two_hosts_resume_from_one_checkpoint_and_learn_what_one_does(hosts, taught):
    saved = teach_worker.CHECKPOINT_STEP
    for host in hosts:
        assert host["interrupted"]["code"] == 130, host["interrupted"]["err"]
        assert host["saved"] == [f"step-{saved:08}"]
        assert host["other skill"]["steps"] == tiny.SETTINGS["steps"] - saved
        assert (host["finished"]["code"], host["finished"]["steps"]) == (0, 0)
    report, other = (json.loads(host["finished"]["out"]) for host in hosts)
    assert report == other
    assert (report["status"], report["forward_path"]["devices"]) == ("active", 2)
    curves = (run["training"]["curves"]["task_loss"] for run in (report, taught.report))
    np.testing.assert_allclose(*curves, rtol=0.02, atol=1e-3)

    written = {report["out"], report["evidence"], *report["reports"]}
    assert {*map(str, Path(report["out"]).parent.iterdir())} == written
    prompts = [row["prompt"] for row in tiny.parcel_examples(range(4))]
    ours, theirs = (Lanes(path).run(prompts, 6) for path in (report["out"], taught.path))
    assert [(r.decision.skill, r.text) for r in ours] == [("parcels", r.text) for r in theirs]


@pytest.mark.devices
@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        ("other seed", "the hosts differ in their settings"),
        ("missing file", "missing.jsonl"),
        ("other skill", "the hosts made different skills"),
        ("full disk", "the disk is full"),
    ],
)
def test_a_fault_on_one_host_stops_both(hosts, attempt, cause):
    for host in hosts:
        assert host[attempt]["code"] == 2
        assert cause in host[attempt]["err"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--devices 1000", "asked for 1000 devices"),
        ("--hosts 2 --host-index 0", "need --coordinator"),
        ("--coordinator 127.0.0.1 --hosts 2 --host-index 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:99999 --hosts 2 --host-index 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:1234", "needs --hosts"),
        ("--coordinator 127.0.0.1:1234 --hosts 2 --host-index 2", "from 0 to N - 1"),
    ],
)
def test_bad_options_are_named_before_any_host_is_awaited(cli, options, cause):
    outcome = cli("teach", *options.split())
    assert outcome.code == 2
    assert cause in outcome.err


def test_one_device_with_sharded_weights_answers_as_usual(cli, taught):
    run = "run", taught.path, "--greedy", "-n", 3, "-p", "hello"
    spread = cli(*run, "--devices", 1, "--shard-weights")
    assert (spread.code, spread.out) == (0, cli(*run).out)
