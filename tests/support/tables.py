"""A small lookup table, and a file in which it is routed."""

from cmfjax.data import Row
from cmfjax.routing.fitting.fit import FitSettings, Prompts, fit_router
from cmfjax.skills.lookup.entries import read_entries
from cmfjax.skills.lookup.record import build_lookup
from tests.support import tiny

ENTRIES = [
    {
        "keys": ["balsam fir", "Abies balsamea", "пихта бальзамическая"],
        "en": {
            "card": "A conifer of the north. It is tall.",
            "fields": {"family": "Pinaceae", "height": "20 m"},
        },
        "ru": {"card": "Хвойное дерево.", "fields": {"family": "Сосновые"}},
    },
    {"keys": ["wild strawberry", "fragaria"], "en": {"card": "A low plant."}},
    {"keys": ["how many"], "en": {"card": "A trap."}},
]


def asking(text, number=0):
    """Marked so plainly that even the tiny model's router knows it."""
    return f"##{number:03}## ;;;;;;;;;;;; {text}"


def build_routed(genome, folder, policy="router_and_key"):
    path = folder / "plants.cmf"
    build_lookup(
        genome,
        read_entries(tiny.write_jsonl(folder / "t.jsonl", ENTRIES)),
        "plants",
        path,
        policy=policy,
    )
    texts = ["balsam fir", "fragaria", "its family", "oak"]
    own = [Row(asking(texts[n % 4], n)) for n in range(100, 220)]
    general = [Row(text) for text in tiny.short_general_prompts()[-200:]]
    fit_router(path, "plants", Prompts(own), Prompts(general), FitSettings(phi_layer=0))
    return path
