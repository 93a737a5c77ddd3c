"""Greedy replies to prompts that open with the same long text, such as a list of tools."""

from collections import defaultdict, deque
from collections.abc import Sequence

import jax

from cmfjax.model.decode import paths
from cmfjax.model.decode.paths import Tokens
from cmfjax.model.decode.prefixes import Prefiller
from cmfjax.model.decode.slots import Shape, Slots
from cmfjax.model.loading import Model
from cmfjax.progress import Progress, silent

# Below this many repeated tokens, the prefiller's trials cost more than they save.
_LEAST_REPEATED = 8192
_PREFIX_BYTES = 1 << 27


def is_worth_sharing(model: Model, prompts: Sequence[Tokens]) -> bool:
    """Short prompts share their prefixes in a batch anyway."""
    if jax.default_backend() != "cpu" or model.config.layout.count > 1:
        return False
    long = sorted([*ids] for ids in prompts if paths.prefill_shape(len(ids), "batched").rows == 1)
    return sum(map(paths.shared_length, long, long[1:])) >= _LEAST_REPEATED


def generate_sharing(
    model: Model, prompts: Sequence[Tokens], max_tokens: int, progress: Progress = silent
) -> list[list[int]]:
    """What `generate` gives, with each opening run once, and a row refilled as soon as it ends."""
    paths.check_prompts(model.config, prompts, max_tokens)
    queues: dict[Shape, deque[int]] = defaultdict(deque)
    for index in sorted(range(len(prompts)), key=lambda index: [*prompts[index]]):
        queues[Shape.of(model, len(prompts[index]), max_tokens, "batched")].append(index)
    replies: list[list[int]] = [[] for _ in prompts]
    prefiller, done = Prefiller(model, _PREFIX_BYTES), 0
    for shape, waiting in queues.items():
        slots, running = Slots(model, shape, prefiller), dict[int, int]()
        while waiting or running:
            fed = {row: replies[index][-1] for row, index in running.items()}
            logits = slots.step(fed) if fed else {}
            free = [row for row in range(shape.rows) if row not in running][: len(waiting)]
            running |= {row: waiting.popleft() for row in free}
            logits |= slots.start({row: prompts[running[row]] for row in free}) if free else {}
            for row, scores in logits.items():
                reply = replies[running[row]]
                reply.append(int(scores.argmax()))
                if reply[-1] in model.frame.stop_ids or len(reply) == max_tokens:
                    del running[row]
                    progress("Generating", done := done + 1, len(prompts))
    return replies
