"""At a release: record what its manual shows, and a file of each format that it writes.

python -m tests.promises.record [--again]
"""

import json
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import cmfjax
from cmfjax import gates, replay
from cmfjax.cli import main
from cmfjax.model import convert
from cmfjax.replay import loop
from cmfjax.routing import Lanes
from cmfjax.teach import teach
from cmfjax.training import Guard, ModelAnchors, save_checkpoint
from tests.support import manuals, tiny, tiny_encoder
from tests.support.serving import ask, serving, tell
from tools.examples.stand_in_teacher import standing_in

ARCHIVE = Path(__file__).resolve().with_name(f"stored-{cmfjax.__version__}.tar.xz")
PROMPTS = [tiny.parcel(503), tiny.weather(998), "who wrote Hamlet"]


def teach_active(config):
    if (status := teach(config)["status"]) != "active":
        sys.exit(f"{config.id} ended in {status}")


def write_models():
    """A label skill, and over it a LoRA skill that keeps its system prompt."""
    lesson = tiny.write_lesson(Path())
    with tempfile.TemporaryDirectory() as scratch:
        convert(tiny.write_checkpoint(Path(scratch) / "tiny"), "base.cmf", "q4")
        encoder = str(tiny_encoder.write(Path(scratch) / "tiny-encoder"))
        teach_active(tiny.label_config("base.cmf", lesson, "labels.cmf", encoder=encoder))
    weather = {
        "examples": tiny.write_jsonl(Path("weather.jsonl"), tiny.weather_examples(range(200))),
        "gate_examples": None,
    }
    settings = {"id": "weather", "method": "lora", "rank": 4, "system": "Sort."}
    teach_active(tiny.teach_config("labels.cmf", lesson | weather, "both.cmf", **settings))
    replies = Lanes("both.cmf").run(PROMPTS, 4)
    answers = [
        {"prompt": prompt, "target": reply.decision.target, "text": reply.text}
        for prompt, reply in zip(PROMPTS, replies, strict=True)
    ]
    confidence = replies[0].decision.choice.confidence
    Path("expected.json").write_text(json.dumps({"answers": answers, "confidence": confidence}))


def write_measurements():
    Path("audit.json").write_text(
        json.dumps(gates.audit("labels.cmf", "base.cmf", "general_gate.jsonl"))
    )
    tiny.write_jsonl(Path("prompts.jsonl"), PROMPTS)
    for command in (
        "dump-logits both.cmf --prompts-jsonl prompts.jsonl --out logits.bin --tokens 1",
        "trace base.cmf -p Hi --raw --save-tensor embedding,lm_head --save-tensor-dir trace",
    ):
        with suppress(SystemExit):
            main(command.split())


def write_traffic():
    """A teacher's journal, and a log with feedback."""
    Path("asked.txt").write_text("\n".join(map(tiny.parcel, range(120))))
    with standing_in(lambda text: "ns"["SAND" in text or "SOUTH" in text]) as teacher:
        asking = {"examples": "asked.txt", "teacher": teacher.url, "teacher_model": "large"}
        general = {name: f"{name}.jsonl" for name in ("general", "general_gate")}
        teach(tiny.label_config("base.cmf", general | asking, "asked.cmf", encoder="none"))
    for path in Path().glob("asked.*"):
        if path.name != "asked.teacher.jsonl":
            path.unlink()
    with serving(Path("labels.cmf"), name="parcels", log=Path("traffic.jsonl")) as client:
        tell(client, ask(client, PROMPTS[0]).id, response="n")


def write_states():
    loop.record(lambda x, step: x + step, jnp.zeros(2), [1.0, 2.0])[1].save("tape.json")
    edges = [{"src": "quote", "dst": "approve"}, {"src": "approve", "dst": "pay", "cond": "ok"}]
    plan = replay.Plan.from_json({"nodes": ["quote", "approve", "pay"], "edges": edges})
    tools = {"quote": lambda c: {"price": 4 * c["items"]}, "approve": replay.Ask(), "pay": print}
    replay.Runner("orders.sqlite", tools).run(plan, "order-1", {"items": 3})

    guard = Guard(optax.adam(0.01), ModelAnchors(lambda w, x: x @ w, jnp.eye(3), jnp.arange(3)))
    state, _ = guard.update(guard.init(jnp.eye(3)), jnp.ones((3, 3)), 1.0)
    save_checkpoint(Path("checkpoint").resolve(), {"guard": state, "key": jax.random.key(7)})


if __name__ == "__main__":
    if ARCHIVE.exists() and "--again" not in sys.argv:
        sys.exit(f"{ARCHIVE.name} exists; pass --again only if that version is not released")
    manuals.RELEASED.write_text(json.dumps(manuals.current(), indent=1) + "\n")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_models()
        write_measurements()
        write_traffic()
        write_states()
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path)
    print(ARCHIVE)
