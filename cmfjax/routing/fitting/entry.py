"""Fitting a router from Python, as `route-fit` does from files."""

from collections.abc import Sequence

from cmfjax import cmf
from cmfjax._io.files import Json, StrPath
from cmfjax._io.progress import Progress, silent
from cmfjax.data import Row
from cmfjax.data.builtin import general_splits
from cmfjax.errors import InputError
from cmfjax.model.encoder.choosing import encoder_for
from cmfjax.routing.descriptors import scored_classes
from cmfjax.routing.fitting import fit
from cmfjax.routing.fitting.thresholds import Goal


def fit_router(
    path: StrPath,
    skill_id: str,
    prompts: Sequence[Row | str],
    general: Sequence[Row | str] | None = None,
    *,
    near_misses: Sequence[Row | str] = (),
    phi_layer: int | None = None,
    encoder: StrPath | None = None,
    false_accept_bound: float = Goal.false_accept_bound,
    progress: Progress = silent,
) -> Json:
    """Append a router that sends prompts like `prompts` to the skill, and return its report.

    Give every prompt that the skill was trained on, so that the gates can refuse to reuse one.
    Skills that were active are stale until `cmfjax.gates.regate` has run.

    Args:
        general: Prompts for the backbone. By default, the built-in calibration set.
        near_misses: Prompts close to the skill's topic that it should leave alone.
        encoder: A hub id or a folder, to store in a file that has none. The router reads the
            file's encoder if there is one, and otherwise the backbone.
    """
    if encoder is not None:
        add_encoder(path, encoder)
    general = general_splits()["calibration"] if general is None else general
    return fit.fit_router(
        path,
        skill_id,
        _prompts(prompts),
        _prompts(general),
        fit.FitSettings(phi_layer, goal=Goal(false_accept_bound)),
        progress=progress,
        near_miss=_prompts(near_misses) if near_misses else None,
    )


def add_encoder(path: StrPath, source: StrPath) -> None:
    file = cmf.open(path)
    if scored_classes(file.header) and "encoder" not in file.header:
        raise InputError(f"{path} has a router that reads the backbone, so leave the encoder out")
    encoder = encoder_for(file, source)
    if "encoder" not in file.header:
        encoder.append_to(path)


def _prompts(given: Sequence[Row | str]) -> fit.Prompts:
    if isinstance(given, str):
        raise InputError("give a list of prompts; read a file with cmfjax.data.read_prompts")
    rows = [Row(item) if isinstance(item, str) else item for item in given]
    return fit.Prompts(rows, trained_on=rows)
