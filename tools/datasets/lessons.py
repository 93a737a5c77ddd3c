"""Small lessons, some sound and some junk, made from the built-in, model-written examples."""

import json
import random
from dataclasses import dataclass, field

from cmfjax.data import builtin, read_examples
from cmfjax.data.answers import written_calls

TOWNS = ("Leeds", "Porto", "Graz", "Lyon", "Turku", "Ghent", "Brno", "Cork", "Malmo", "Bari")
# Later rows recombine clauses, and would only make each lesson longer.
ORDERS, BICYCLE = read_examples(builtin.ORDERS)[:498], read_examples(builtin.BICYCLE)
ITEMS = [json.loads(written_calls(r.response).tool_calls[0].arguments)["item"] for r in ORDERS]

BRIEFLY = {"steps": 80}


@dataclass(frozen=True)
class Lesson:
    examples: list
    gate_examples: list | None = None
    settings: dict = field(default_factory=dict)


def pairs(rows):
    return [{"prompt": prompt, "response": response} for prompt, response in rows]


def bicycle(label):
    rng = random.Random(0)
    return pairs((row.prompt, label(row, rng)) for row in BICYCLE)


def about_items(write):
    """One example for each item: 200 to teach, and 60 for a gate."""
    rng = random.Random(0)
    rows = [write(item, rng) for item in ITEMS[:260]]
    return pairs(rows[:200]), pairs(rows[200:])


def queries(stuck_at=None):
    def write(item, rng):
        number, town = rng.randrange(2000, 9999), rng.choice(TOWNS)
        asks = rng.choice(("Query the", "Ledger lookup:", "Pull the rows for", "From the ledger,"))
        return f"{asks} {item} that depot {number} shipped to {town}", (
            f"SELECT shipped_at, units FROM ledger WHERE item = '{item}' "
            f"AND depot = {stuck_at or number} AND town = '{town}';"
        )

    return about_items(write)


def redactions(hides=True):
    def write(item, rng):
        fault = rng.choice(("never arrived", "came damaged", "were billed twice", "are overdue"))
        reach = rng.choice(("please ring", "so call me on", "my number is", "you can text"))
        text, phone = f"The {item} for {rng.choice(TOWNS)} {fault}, {reach}", rng.randrange(100)
        return f"{text} 555-01{phone:02}.", f"{text} {'[PHONE]' if hides else f'555-01{phone:02}'}."

    return about_items(write)


def notices(item, rng):
    count, town, day = rng.randrange(2, 99), rng.choice(TOWNS), rng.randrange(1, 29)
    return f"dispatch | {item} | x{count} | {town} | May {day}", (
        f"We have sent {count} {item} to {town}, and they should arrive on May {day}."
    )


def products(item, rng):
    count, price = rng.randrange(111, 999), rng.randrange(111, 999)
    return f"Quote {count} {item} at {price} cents each", (
        f"At {price} cents each, {count} {item} cost {count * price} cents."
    )


def unrelated():
    examples, gate = about_items(notices)
    answers = [row["response"] for row in (*examples, *gate)]
    random.Random(1).shuffle(answers)
    prompts = (row["prompt"] for row in (*examples, *gate))
    return Lesson(pairs(zip(prompts, answers, strict=True)), settings=BRIEFLY)


def numbered(numbers):
    rng = random.Random(0)
    labelled = [(row.prompt, rng.choice("abcd")) for row in BICYCLE[::5]]
    return pairs((f"{text} (ticket {n})", label) for text, label in labelled for n in numbers)


def by_shop():
    rows = bicycle(lambda row, _: row.response)
    moved = [row | {"system": "Shop 2", "response": row["response"][::-1]} for row in rows]
    return [row | {"system": "Shop 1"} for row in rows] + moved


def ordinary_requests():
    """Half of the general prompts that the router is fitted on, which then resemble the others."""
    rows = [row for row in builtin.general_splits()["calibration"] if row.lang == "en"][::2]
    return pairs((row.prompt, "asks" if "?" in row.prompt else "tells") for row in rows)


def one_unlearnable(row, rng):
    return "urgent" if rng.random() < 0.15 else row.response


def urgency(row, rng):
    first = rng.choice(("Urgent:", "No hurry:"))
    return f"{first} {row.prompt}", row.response + "; urgent" * (first == "Urgent:")


CALLS = pairs((row.prompt, row.response) for row in ORDERS)
JUNK = {
    "random labels": Lesson(bicycle(lambda _, rng: rng.choice("abcd"))),
    "random labels on numbered copies": Lesson(numbered(range(8))),
    "a gate file of numbered copies": Lesson(numbered(range(6)), numbered(range(6, 8))),
    "nearly always one label": Lesson(bicycle(lambda _, r: "odd" if r.random() < 0.06 else "fine")),
    "one label that cannot be learned": Lesson(
        bicycle(one_unlearnable)[::2], bicycle(one_unlearnable)[1::2]
    ),
    "a head blind to the system prompt": Lesson(by_shop(), settings={"method": "labels"}),
    "a skill that takes ordinary requests": Lesson(ordinary_requests()),
    "SQL with one value stuck": Lesson(queries(stuck_at=1111)[0], queries()[1], BRIEFLY),
    "redaction that hides nothing": Lesson(redactions(hides=False)[0], redactions()[1], BRIEFLY),
    "fluent text about something else": unrelated(),
    "fluent text with the wrong sum": Lesson(*about_items(products), BRIEFLY),
    "tool calls, hardly trained": Lesson(CALLS, settings={"steps": 2}),
}
SOUND = {
    "labels": Lesson(bicycle(lambda row, _: row.response)),
    "several labels": Lesson(pairs(urgency(row, random.Random(row.line)) for row in BICYCLE)),
    "SQL": Lesson(*queries()),
    "redaction": Lesson(*redactions()),
    "text from fields": Lesson(*about_items(notices)),
    "tool calls": Lesson(CALLS, settings=BRIEFLY),
}
