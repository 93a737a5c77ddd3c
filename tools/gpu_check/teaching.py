"""A whole `teach`, on the small model and the lesson that the tests use."""

from functools import partial
from pathlib import Path

from cmfjax.cli.runtime import configure_jax
from cmfjax.teach import teach
from tests.support import tiny, tiny_encoder


def _teach(method, precision):
    folder = Path(f"{method}-{precision}").resolve()
    model, out = tiny.write_checkpoint(folder / "tiny"), folder / "parcels.cmf"
    lesson = tiny.write_lesson(folder)
    settings = {"method": method, "precision": precision}
    settings |= {"steps": None} if method == "labels" else {}
    if method != "ffn":
        settings["encoder"] = tiny_encoder.write(folder / "encoder")
    report = teach(tiny.teach_config(model, lesson, out, **settings))
    kept = ("pass", "verdicts", "seconds", "peak_memory", "forward_path")
    return {key: report.get(key) for key in kept}


def check(method, precision):
    configure_jax()
    yield f"{method} in {precision}", partial(_teach, method, precision)
