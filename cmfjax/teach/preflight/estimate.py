"""Before any long work: check each row, estimate the cost, and refuse a run that cannot fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from cmfjax._io.files import Json
from cmfjax._numeric.stats import lower95, upper95
from cmfjax.data import Row
from cmfjax.data.families import families
from cmfjax.data.rows import distinct
from cmfjax.data.values import list_lines
from cmfjax.errors import InputError
from cmfjax.model.settings import BF16
from cmfjax.routing import Lanes
from cmfjax.routing.fitting.thresholds import MIN_RECALL
from cmfjax.teach.inputs import without
from cmfjax.teach.lengths import framed
from cmfjax.teach.methods.method import Method
from cmfjax.teach.preflight import machine
from cmfjax.teach.preflight.costs import Lengths, Size, Workload
from cmfjax.teach.preflight.topics import overlap_advice
from cmfjax.teach.workshop import Workshop

_GB = 1e9
# Below this many gate examples, the interval of a rate near 0.9 is wider than 0.1.
_FEW_EXAMPLES = 150
_PACKED_BYTES = {"q8": 1.0, "q4": 18 / 32}
_SHOWN = 5


class _Framed(NamedTuple):
    row: Row
    prompt: list[int]
    reply_tokens: int

    @property
    def tokens(self) -> int:
        return len(self.prompt) + self.reply_tokens


def preflight(shop: Workshop, method: Method, identity_tokens: int) -> Json:
    """The estimate, with `lines` to show the user. No weight is loaded."""
    run, inputs, lanes = shop.run, shop.inputs, shop.reference
    demand, room = method.demand(shop), identity_tokens + 1
    sets = {
        name: _measure(lanes, [_Framed(r, *framed(shop.set_frames[name], r, room)) for r in rows])
        for name, rows in inputs.sets.items()
        if rows
    }
    size = Size.of(lanes.file, lanes.config)
    encoder = shop.file_encoder if shop.encoder or shop.routes_by_encoder else None
    routing = (
        shop.router.router_variants,
        encoder.settings if encoder else None,
        shop.routes_by_encoder,
    )
    workload = Workload(run, demand, lanes.config, size, sets, identity_tokens, *routing)
    available = run.memory_limit * _GB if run.memory_limit else machine.available_memory()
    _refuse_if_too_large(workload, available)
    machine.check_disks(workload.disk())
    rate, parts = machine.product_rate(lanes.config), workload.memory(machine.has_device_memory())
    seconds, memory = workload.seconds(rate), sum(parts.values())
    cost = (
        f"Expect about {_duration(sum(seconds.values()))} and {memory / _GB:.1f} GB of memory "
        f"({available / _GB:.1f} GB are available)."
    )
    warnings = (
        left_out(inputs.describe()["left_out"]),
        few_examples(len(families(distinct(without(inputs.gate, inputs.copies))))),
        repeated_examples(inputs.repeats()),
        overlap_advice(inputs.overlap, inputs.gates_on_built_in),
    )
    unused = [f"Unused columns of {file}: {names}." for file, names in inputs.unused.items()]
    first = _first_example(inputs.train[0], method.sees(shop.frame, inputs.train[0]))
    return {
        "lines": [
            *_sources(shop, method),
            *method.remarks(shop),
            *_schema(shop),
            cost,
            *filter(None, warnings),
            *unused,
            first,
        ],
        "operations_per_second": round(rate),
        "seconds": {stage: round(value, 1) for stage, value in seconds.items()},
        "memory": round(memory),
        "memory_parts": {name: round(value) for name, value in parts.items()},
        "memory_available": round(available),
    }


def _sources(shop: Workshop, method: Method) -> list[str]:
    head = method.reads_encoder and shop.encoder
    readers = ["the label head"] * bool(head) + ["the router"] * shop.routes_by_encoder
    if not readers or shop.file_encoder is None:
        return []
    tied = "" if shop.routes_by_encoder else " The router reads the backbone, which is slower."
    return [f"Encoder: {shop.file_encoder.settings['name']}, for {' and '.join(readers)}.{tied}"]


def _schema(shop: Workshop) -> list[str]:
    if not (shop.frame.habits and (schema := shop.frame.habits.schema)):
        return []
    if "words" in schema:
        return [f"Each answer is held to the words of its request, and {schema['words']}."]
    forms = {"json": "JSON of the examples' schema", "calls": "tool calls", "text": "plain text"}
    return [f"Each answer is held to: {' or '.join(forms[f] for f in forms if schema.get(f))}."]


def _first_example(row: Row, parts: dict[str, str]) -> str:
    """Quoted, so that spacing shows."""
    title = f"The first example ({Path(row.file).name} line {row.line}), as the model sees it:"
    return "\n".join([title, *(f"  {name:<8}{text!r}" for name, text in parts.items())])


def left_out(lines: Json) -> str | None:
    """From `Inputs.describe`."""
    causes = {
        "too_long": "Too long for this model, and left out",
        "copies": "Near copies of taught examples, and so not counted by the gates",
    }
    found = [
        f"{cause}: {file} {list_lines(own)}."
        for name, cause in causes.items()
        for file, own in lines[name].items()
    ]
    return " ".join(found) or None


def few_examples(count: int) -> str | None:
    """What so few gate examples can show, if they are few."""
    if count >= _FEW_EXAMPLES:
        return None
    hits = math.ceil(MIN_RECALL * count)
    return (
        f"With {count} gate examples the intervals are wide: a recall or exact match of "
        f"{hits / count:.2f} means {lower95(hits, count):.2f} to {upper95(hits, count):.2f}, "
        f"and the recall gate fails at {count - hits + 1} missed."
    )


def repeated_examples(files: Sequence[Json]) -> str | None:
    """From `Inputs.repeats`."""

    def of(file: Json) -> str:
        conflicts = file["conflicting_lines"]
        lines = "; ".join(" and ".join(map(str, group[:3])) for group in conflicts[:_SHOWN])
        where = f" (lines {lines}{'; ...' * (len(conflicts) > _SHOWN)})" if conflicts else ""
        return (
            f"In {file['file']}, rows that repeat another: {file['repeated_rows']}; "
            f"prompts with conflicting responses: {len(conflicts)}{where}."
        )

    return " ".join([*map(of, files), "Every row is kept."]) if files else None


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{round(seconds, -1):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"


def _measure(lanes: Lanes, rows: Sequence[_Framed]) -> Lengths:
    prompts = [row.prompt for row in rows]
    pairs = zip(min(prompts), max(prompts), strict=False)
    return Lengths(
        rows=len(rows),
        prompt=fmean(map(len, prompts)),
        shared=sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)),
        last_message=fmean(len(lanes.frame.encode_plain(r.row.prompt)) for r in rows),
        reply=fmean(row.reply_tokens for row in rows),
        longest=max(row.tokens for row in rows),
    )


def _needed(workload: Workload) -> float:
    parts = workload.memory(machine.has_device_memory())
    return sum(parts.values()) - parts.get("mapped_files", 0)


def _refuse_if_too_large(workload: Workload, available: float) -> None:
    if (needed := _needed(workload)) <= available:
        return
    fitting = (
        f"set {settings} in the config file, which needs about {_needed(smaller) / _GB:.1f} GB"
        for settings, smaller in _economies(workload)
        if _needed(smaller) <= available
    )
    pool = None if workload.run.memory_limit else machine.larger_pool(needed)
    remedy = pool or next(fitting, "choose a smaller --model")
    raise InputError(
        f"this run needs about {needed / _GB:.1f} GB of memory, and {available / _GB:.1f} GB are "
        f"available; {remedy}, or raise --memory-limit to try it"
    )


def _economies(workload: Workload) -> Iterator[tuple[str, Workload]]:
    """Smaller runs with the settings that give them, each keeping the savings before it."""
    settings: dict[str, object] = {}

    def described() -> tuple[str, Workload]:
        return ", ".join(f"{name} = {value}" for name, value in settings.items()), workload

    def worthwhile(smaller: Workload) -> bool:
        return _needed(smaller) < 0.98 * _needed(workload)

    while recipe := workload.recipe:
        batch, layers = max(recipe.batch_size // 2, 1), max(len(recipe.layers) // 2, 1)
        halved = {
            ("batch_size", batch): replace(recipe, batch_size=batch),
            ("layers", layers): replace(recipe, layers=recipe.layers[-layers:]),
        }
        options = {
            change: replace(workload, demand=replace(workload.demand, recipe=less))
            for change, less in halved.items()
        }
        change = min(options, key=lambda change: _needed(options[change]))
        if not worthwhile(options[change]):
            break
        workload, settings[change[0]] = options[change], change[1]
        yield described()
    if workload.model.precision != BF16:
        workload = replace(workload, model=replace(workload.model, precision=BF16))
        settings["precision"] = '"bf16"'
        yield described()
    workload = replace(workload, run=replace(workload.run, packed=True))
    settings["packed"] = "true"
    yield described()
    if not workload.run.model.endswith(".cmf"):  # a sealed file is never converted again
        for quant, per_value in _PACKED_BYTES.items():
            size = replace(workload.size, packed_bytes=round(per_value * workload.size.parameters))
            workload, settings["quant"] = replace(workload, size=size), f'"{quant}"'
            yield described()
