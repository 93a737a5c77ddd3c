"""Which tokens run next, and in which pages: pure functions from one `Schedule` to the next.

A prompt's last token is left to the decoding program, so the prompt program never picks a token,
and it alone writes the pages that are shared.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cmfjax._numeric.integers import ceil_div
from cmfjax.engine.drafts import draft
from cmfjax.engine.pages import Pages, prefix_names
from cmfjax.engine.shapes import Shapes

ON_DEVICE = -1
"""In place of a token that an earlier step picks, and that the host has not seen yet."""
# After this many prompt steps in a row, running replies get a token.
_PROMPT_STREAK = 8


class Lane(NamedTuple):
    name: str | None = None
    batch: Hashable = None
    """Lanes with the same weights, apart from adapters, have the same batch."""
    adapted: bool = False


@dataclass(frozen=True)
class Entry:
    """What the scheduler knows of a request."""

    number: int
    ids: tuple[int, ...]
    max_tokens: int
    """0 only reads the prompt."""
    lane: Lane = field(default_factory=Lane)
    stop_ids: tuple[int, ...] = ()
    read_from: int | None = None
    """The tokens from here on must run, even if their pages could be shared."""
    constrained: bool = False
    """Whether the host must see each token before the next can be picked."""
    salt: str = ""
    """Only requests with the same one share pages."""
    replied: tuple[int, ...] = ()
    """Its reply before it had to give way. Those tokens run again as rows, for the same bits."""

    @property
    def prompt_end(self) -> int:
        return len(self.ids) - bool(self.max_tokens)

    @property
    def length(self) -> int:
        return len(self.ids) + self.max_tokens


@dataclass(frozen=True)
class Running:
    entry: Entry
    pages: tuple[int, ...]
    names: tuple[bytes, ...]
    tokens: tuple[int, ...]
    """The prompt, and as much of the reply as the host has seen."""
    fed: int
    """How many positions have been planned."""
    room: int
    """How many of its positions have a page."""
    seat: int = 0
    last_turn: int = 0

    @property
    def decodes(self) -> bool:
        return self.entry.prompt_end <= self.fed < self.room - 1

    @property
    def is_starved(self) -> bool:
        return self.room - 1 <= self.fed < self.entry.length - 1


@dataclass(frozen=True)
class Schedule:
    shapes: Shapes
    pages: Pages
    waiting: tuple[Entry, ...] = ()
    running: Mapping[int, Running] = field(default_factory=dict)
    turn: int = 0
    prompt_streak: int = 0

    @classmethod
    def empty(cls, shapes: Shapes, pages: int) -> "Schedule":
        return cls(shapes, Pages(tuple(range(pages))))


class Span(NamedTuple):
    """Consecutive tokens of one request."""

    entry: Entry
    pages: tuple[int, ...]
    start: int
    tokens: tuple[int, ...]
    seat: int = 0


class Plan(NamedTuple):
    decodes: bool
    groups: tuple[tuple[Span, ...], ...]
    """When decoding, a group is a row of one token. A request's drafted tokens follow its row."""

    @property
    def spans(self) -> list[Span]:
        return [span for group in self.groups for span in group]


class Accepted(NamedTuple):
    number: int
    row: int
    last: bool


def submit(schedule: Schedule, *entries: Entry) -> Schedule:
    """Each must fit the context and the pool of pages by itself."""
    return replace(schedule, waiting=(*schedule.waiting, *entries))


def remove(schedule: Schedule, number: int) -> Schedule:
    """Steps run in order, so its pages are free even if a step that uses them has yet to end."""
    if number not in schedule.running:
        return replace(schedule, waiting=tuple(e for e in schedule.waiting if e.number != number))
    running = {n: other for n, other in schedule.running.items() if n != number}
    held = {page for other in running.values() for page in other.pages}
    pages = schedule.pages.release(schedule.running[number].pages, held)
    return replace(schedule, running=running, pages=pages)


def plan(schedule: Schedule) -> tuple[Schedule, Plan | None]:
    """The next step: prompts while rows are free for them, and else a token for each row."""
    schedule = _with_room(schedule)
    ready = [running for running in schedule.running.values() if running.decodes]
    if _prompts_are_due(schedule, ready):
        schedule, prompts = _plan_prompts(schedule)
        if prompts.groups:
            return replace(schedule, prompt_streak=schedule.prompt_streak + 1), prompts
        ready = [running for running in schedule.running.values() if running.decodes]
    return _plan_decoding(schedule, ready) if ready else (schedule, None)


def needs_result(schedule: Schedule, step: Plan) -> bool:
    """Whether the step after this one depends on tokens that only the host can act on."""
    numbers = {span.entry.number for span in step.spans}
    drafts = schedule.shapes.guesses and 2 * len(numbers) <= schedule.shapes.rows
    drafted = len(numbers) < len(step.groups)
    return drafts or drafted or any(span.entry.constrained for span in step.spans)


def absorb(
    schedule: Schedule, step: Plan, picked: Sequence[int]
) -> tuple[Schedule, list[Accepted]]:
    """Take a decoding step's tokens. A row counts if it was fed its request's true last token."""
    accepted = []
    for row, (entry, _, start, (fed,), _) in enumerate(step.spans):
        running = schedule.running.get(entry.number)
        if running is None or len(running.tokens) != start + 1:
            continue
        if fed not in (ON_DEVICE, running.tokens[-1]):
            continue
        last = picked[row] in entry.stop_ids or start + 2 == entry.length
        accepted.append(Accepted(entry.number, row, last))
        tokens, planned = (*running.tokens, picked[row]), max(running.fed, start + 1)
        schedule = _with(schedule, replace(running, tokens=tokens, fed=planned))
        schedule = remove(schedule, entry.number) if last else schedule
    return schedule, accepted


def _with(schedule: Schedule, *changed: Running) -> Schedule:
    return replace(schedule, running={**schedule.running, **{r.entry.number: r for r in changed}})


def _unread(schedule: Schedule) -> Running | None:
    """Prompts are read one after another, so at most one is unfinished."""
    return next((r for r in schedule.running.values() if r.fed < r.entry.prompt_end), None)


def _prompts_are_due(schedule: Schedule, ready: Sequence[Running]) -> bool:
    unread = _unread(schedule)
    following = unread.entry if unread else next(iter(schedule.waiting), None)
    if following is None or (ready and schedule.prompt_streak >= _PROMPT_STREAK):
        return False
    return sum(r.entry.lane.batch == following.lane.batch for r in ready) < schedule.shapes.rows


def _fit_together(lanes: set[Lane], shapes: Shapes) -> bool:
    adapters = sum(lane.adapted for lane in lanes)
    return len({lane.batch for lane in lanes}) == 1 and adapters <= shapes.slots


def _admit(schedule: Schedule) -> Schedule | None:
    """The first in the queue, unless a running request lacks pages."""
    entry, shapes, others = schedule.waiting[0], schedule.shapes, schedule.running.values()
    seats = {*range(shapes.seats)} - {other.seat for other in others}
    if any(other.is_starved for other in others) or (shapes.seats and not seats):
        return None
    # Pages do not hold the memory that a prefix leaves, so then it cannot be shared.
    prefix = () if shapes.seats else entry.ids[: entry.prompt_end]
    names = prefix_names((entry.lane.name, entry.salt), prefix, shapes.page)
    wanted = names if entry.read_from is None else names[: entry.read_from // shapes.page]
    tokens = (*entry.ids, *entry.replied)
    room = min(entry.length, shapes.pages_for(len(tokens) + shapes.reserve) * shapes.page)
    if (taken := schedule.pages.take(shapes.pages_for(room), wanted)) is None:
        return None
    left, pages, shared = taken
    fed, seat = shared * shapes.page, min(seats, default=0)
    running = Running(entry, pages, names, tokens, fed, room, seat, schedule.turn)
    return _with(replace(schedule, pages=left, waiting=schedule.waiting[1:]), running)


def _with_room(schedule: Schedule) -> Schedule:
    """Replies get more pages, the oldest first. If none can go on, the newest gives way."""
    shapes = schedule.shapes
    for running in schedule.running.values():
        length, ahead = running.entry.length, running.fed + shapes.guesses + 2
        if running.room < min(length, ahead) and schedule.pages.idle:
            wanted = shapes.pages_for(min(length, running.room + shapes.reserve))
            count = min(wanted - len(running.pages), len(schedule.pages.idle))
            taken = schedule.pages.take(count, ())
            assert taken is not None
            pages = (*running.pages, *taken[1])
            grown = replace(running, pages=pages, room=min(length, len(pages) * shapes.page))
            schedule = _with(replace(schedule, pages=taken[0]), grown)
    if not schedule.running or not all(own.is_starved for own in schedule.running.values()):
        return schedule
    *_, newest = schedule.running.values()
    entry = replace(newest.entry, replied=newest.tokens[len(newest.entry.ids) :])
    schedule = remove(schedule, entry.number)
    return _with_room(replace(schedule, waiting=(entry, *schedule.waiting)))


def _plan_prompts(schedule: Schedule) -> tuple[Schedule, Plan]:
    shapes, lanes = schedule.shapes, set[Lane]()
    groups: list[list[Span]] = [[]]
    while len(groups) <= shapes.groups:
        if (unread := _unread(schedule)) is None:
            fits = schedule.waiting and _fit_together(lanes | {schedule.waiting[0].lane}, shapes)
            if not fits or (admitted := _admit(schedule)) is None:
                break
            schedule = admitted
            continue
        entry, start = unread.entry, unread.fed
        room = shapes.group_tokens - sum(len(span.tokens) for span in groups[-1])
        end = min(start + room, entry.prompt_end)
        ends = [end, *(span.start + len(span.tokens) for span in groups[-1])]
        if not room or sum(ceil_div(n, shapes.block) for n in ends) > shapes.walk:
            groups.append([])
            continue
        lanes.add(entry.lane)
        groups[-1].append(Span(entry, unread.pages, start, entry.ids[start:end], unread.seat))
        # A layer writes before it reads, so even the next prompt of this step can share these.
        pages = schedule.pages.naming(unread.names[: end // shapes.page], unread.pages)
        schedule = _with(replace(schedule, pages=pages), replace(unread, fed=end))
    # Prompts that are only read end now. Any sooner, this very step could write over their pages.
    for number in [n for n, own in schedule.running.items() if own.fed == own.entry.length]:
        schedule = remove(schedule, number)
    return schedule, Plan(False, tuple(tuple(group) for group in groups if group))


def _plan_decoding(schedule: Schedule, ready: Sequence[Running]) -> tuple[Schedule, Plan]:
    """Whoever has waited longest chooses the batch."""
    shapes, lanes, chosen = schedule.shapes, set[Lane](), list[Running]()
    for running in sorted(ready, key=lambda running: running.last_turn):
        if len(chosen) < shapes.rows and _fit_together(lanes | {running.entry.lane}, shapes):
            lanes.add(running.entry.lane)
            chosen.append(running)
    guesses = min(shapes.rows // len(chosen) - 1, shapes.guesses)
    rows = [
        (Span(running.entry, running.pages, position, (token,), running.seat),)
        for running in chosen
        for position, token in enumerate(_next_tokens(running, guesses), running.fed)
    ]
    turn = schedule.turn + 1
    moved = (replace(running, fed=running.fed + 1, last_turn=turn) for running in chosen)
    return _with(replace(schedule, turn=turn, prompt_streak=0), *moved), Plan(True, tuple(rows))


def _next_tokens(running: Running, guesses: int) -> tuple[int, ...]:
    if running.fed == len(running.tokens):
        return (ON_DEVICE,)
    if running.fed < len(running.tokens) - 1:
        return (running.tokens[running.fed],)
    count = 0 if running.entry.constrained else min(guesses, running.room - 2 - running.fed)
    return running.tokens[-1], *(draft(running.tokens, count) if count else ())
