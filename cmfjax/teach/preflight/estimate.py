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
from cmfjax.data.rows import distinct
from cmfjax.errors import InputError, UnsupportedError
from cmfjax.model.chat.frame import Frame
from cmfjax.model.settings import BF16
from cmfjax.routing import Lanes
from cmfjax.routing.fitting.thresholds import MIN_RECALL
from cmfjax.teach.examples import MAX_EXAMPLE_TOKENS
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
    demand, skill_frame = method.demand(shop), method.frame(shop)
    framed = {
        name: _frame(lanes, skill_frame, name, rows, identity_tokens)
        for name, rows in inputs.sets.items()
        if rows
    }
    # The encoder reads a message of any length, so only what the backbone must run has a limit.
    unlimited = method.reads_encoder and shop.encoder and shop.routes_by_encoder
    limited = [framed["general_gate"]] if unlimited else framed.values()
    _refuse_long_rows(lanes, [row for rows in limited for row in rows])
    sets = {name: _measure(lanes, rows) for name, rows in framed.items()}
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
        few_examples(len(distinct(inputs.gate))),
        repeated_examples(inputs.repeats()),
        overlap_advice(inputs.overlap, inputs.gates_on_built_in),
    )
    unused = [f"Unused columns of {file}: {names}." for file, names in inputs.unused.items()]
    first = _first_example(inputs.train[0], method.sees(skill_frame, inputs.train[0]))
    return {
        "lines": [
            *_sources(shop, method),
            *method.remarks(shop),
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


def _first_example(row: Row, parts: dict[str, str]) -> str:
    """Quoted, so that spacing shows."""
    title = f"The first example ({Path(row.file).name} line {row.line}), as the model sees it:"
    return "\n".join([title, *(f"  {name:<8}{text!r}" for name, text in parts.items())])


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


def _frame(
    lanes: Lanes, skill_frame: Frame, name: str, rows: Sequence[Row], identity_tokens: int
) -> list[_Framed]:
    is_example = name in ("train", "calibration", "gate")
    frame = skill_frame if is_example or name == "general" else lanes.frame

    def framed(row: Row) -> _Framed:
        try:
            prompt = frame.encode_prompt(row.request)
        except UnsupportedError as error:
            raise InputError(f"{row.place}: {error}") from None
        if is_example:
            return _Framed(row, prompt, len(frame.encode_reply(row.response or "")))
        return _Framed(row, prompt, identity_tokens + 1)

    return [framed(row) for row in rows]


def _refuse_long_rows(lanes: Lanes, rows: Sequence[_Framed]) -> None:
    limit = min(lanes.config.max_positions, MAX_EXAMPLE_TOKENS)
    long = sorted((r for r in rows if r.tokens > limit), key=lambda r: (r.row.file, r.row.line))
    if not long:
        return
    first, *others = long
    places = ", ".join(f"{Path(r.row.file).name} line {r.row.line}" for r in others[:_SHOWN])
    more = f". Other rows too long: {len(others)} ({places}{', ...' * (len(others) > _SHOWN)})"
    raise InputError(
        f"{first.row.place}: {first.tokens} tokens, and the limit is {limit}; "
        f"shorten or remove it{more if others else ''}"
    )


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
