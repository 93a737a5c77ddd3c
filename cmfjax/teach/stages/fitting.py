"""Fitting the router, and the rules for conversations."""

from collections.abc import Sequence

from cmfjax._io.files import Json
from cmfjax.data import Row
from cmfjax.data.conversations import user_turns
from cmfjax.data.rows import distinct
from cmfjax.gates.gate import gate_lanes, share_backbone
from cmfjax.routing.fitting.fit import FitSettings, Prompts, fit_router
from cmfjax.routing.fitting.follow_ups import (
    continuing,
    fit_earlier_turns,
    fit_follow_ups,
    general_phi,
    store_rules,
)
from cmfjax.routing.fitting.search import Fixed
from cmfjax.routing.fitting.thresholds import Goal
from cmfjax.teach.preflight.machine import return_freed_memory
from cmfjax.teach.workshop import Workshop


def fit(shop: Workshop, near_misses: bool) -> Json:
    return_freed_memory()
    run, router, inputs = shop.run, shop.router, shop.inputs
    seen = inputs.taught
    gate, lesson = _for_evidence(inputs.gate), inputs.material.to_json() | {"settings": shop.recipe}
    skill = Prompts(shop.router_rows, inputs.sha256["examples"], seen, gate, lesson)

    def left_alone(name: str) -> Prompts:
        rows, gate = inputs.sets[name], inputs.sets[f"{name}_gate"]
        return Prompts(rows, inputs.sha256[name], rows, _for_evidence(gate))

    settings = FitSettings(
        phi_layer=router.phi_layer,
        fixed=Fixed(router.router_rank, router.router_margin),
        goal=Goal(router.false_accept_bound, len(distinct(inputs.general_gate))),
        widen=router.router_variants,
        besides=inputs.besides,
        excluded={row.digest for row in inputs.excluded},
    )
    fitted = fit_router(
        shop.candidate,
        run.id,
        skill,
        left_alone("general"),
        settings,
        shop.features,
        shop.progress,
        near_miss=left_alone("near_miss") if near_misses and inputs.near_miss else None,
        leave_out=[run.replace] if run.replace else [],
    )
    _fit_conversations(shop, seen)
    return fitted


def _fit_conversations(shop: Workshop, taught: Sequence[Row]) -> None:
    inputs, skill = shop.inputs, shop.run.id
    if not any(user_turns(row.request) for row in taught):
        return
    lanes = gate_lanes(shop.candidate, include_quarantine=True, packed=shop.run.packed)
    share_backbone(lanes, shop.reference)
    others = general_phi(lanes, inputs.general)
    rules = {"earlier_turns": fit_earlier_turns(lanes, skill, taught, others).to_json()}
    # Only if the gate has conversations with which to measure the rule.
    is_measured = continuing(lanes, skill, [*inputs.gate, *inputs.follow_up_gate])
    if is_measured and (rule := fit_follow_ups(lanes, skill, taught, others)):
        rules["follow_ups"] = rule.to_json()
    store_rules(lanes.file, skill, rules)


def _for_evidence(rows: Sequence[Row]) -> list[Row]:
    """The sidecar serves the router, which reads only a conversation's last message."""
    return [row.asking(row.prompt) for row in rows]
