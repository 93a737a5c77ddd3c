"""A run and its folder: `run.json`, `curve.png` and Orbax checkpoints."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import jax

from cmfjax._io.files import explain_os_errors, read_json_object, write_json
from cmfjax.errors import FormatError, InputError
from cmfjax.training import restore_checkpoint, save_checkpoint

from .plot import plot_curves

_VERSION = 1
_MAY_CHANGE_ON_RESUME = ("rounds", "stop_at", "checkpoint_rounds")


def train(agent, config, folder):
    """Train until `stop_at`, the last round or a halt, continuing from the folder's checkpoint."""
    folder = Path(folder)
    init_key, curve_key, final_key = jax.random.split(jax.random.key(config.seed), 3)
    settings = json.loads(json.dumps(asdict(config)))
    curve = _saved_curve(folder, settings)
    state = agent.init(init_key)
    if curve:
        state = restore_checkpoint(_checkpoint(folder, len(curve)), state)
    elif agent.protection.active and not agent.protection.kept(state.learner.params):
        raise InputError("the protected actions cannot all be made greedy; do two contradict?")
    with explain_os_errors("create", folder):
        folder.mkdir(parents=True, exist_ok=True)
    record = {"version": _VERSION, "config": settings, "curve": curve}

    def finished():
        reached = bool(curve) and curve[-1]["return"] >= config.stop_at
        return reached or len(curve) >= config.rounds or bool(state.learner.halted)

    while not finished():
        state, loss = agent.train_round(state)
        key = jax.random.fold_in(curve_key, len(curve))
        point = {
            "steps": int(state.replay.written) * config.environments,
            "return": float(agent.evaluate(key, state.learner.params, 0.0).mean()),
            "loss": float(loss),
            "refusals": int(state.learner.refusals),
        }
        curve.append(point)
        print(", ".join(f"{name} {x:g}" for name, x in point.items()), file=sys.stderr)
        if finished() or len(curve) % config.checkpoint_rounds == 0:
            # The record goes first, so that every checkpoint has its part of the curve.
            write_json(folder / "run.json", record)
            save_checkpoint(_checkpoint(folder, len(curve)), state)

    record["result"] = _result(agent, state, final_key)
    write_json(folder / "run.json", record)
    plot_curves([record], folder / "curve.png")
    return record


def read_record(folder):
    record = read_json_object(Path(folder) / "run.json")
    if record.get("version") != _VERSION or not record.keys() >= {"config", "curve"}:
        raise FormatError(f"{folder}/run.json is not the record of a run, version {_VERSION}")
    return record


def _result(agent, state, key):
    """Measured on fresh episodes, since those of the curve decided when to stop."""
    params, protection = state.learner.accepted.params, agent.protection
    returns = agent.evaluate(key, params, 0.0)
    return {
        "return": float(returns.mean()),
        "standard_error": float(returns.std()) / len(returns) ** 0.5,
        "random_return": float(agent.evaluate(key, params, 1.0).mean()),
        "steps": int(state.replay.written) * agent.config.environments,
        "refusals": int(state.learner.refusals),
        "halted": agent.guard.explain(state.learner) if state.learner.halted else None,
        "protected_actions_kept": bool(protection.kept(params)) if protection.active else None,
        "diagnostics": {name: x.tolist() for name, x in vars(state.diagnostics).items()},
    }


def _checkpoint(folder, rounds):
    return folder / f"checkpoint-{rounds:04d}"


def _saved_curve(folder, settings):
    """The curve up to the latest checkpoint; empty for a new run."""
    if not (folder / "run.json").exists():
        if folder.is_dir() and any(folder.iterdir()):
            raise InputError(f"{folder} holds other files; give the run a folder of its own")
        return []
    record = read_record(folder)
    for name, value in settings.items():
        if name not in _MAY_CHANGE_ON_RESUME and record["config"].get(name) != value:
            raise InputError(
                f"{folder} holds a run with {name} = {record['config'].get(name)}, not {value}; "
                "choose another folder"
            )
    saved = [n for n in range(len(record["curve"]) + 1) if _checkpoint(folder, n).is_dir()]
    return record["curve"][: max(saved, default=0)]
