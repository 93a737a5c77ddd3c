"""What a fit leaves: its figures, its mistakes, and the router in the file's header."""

from collections.abc import Sequence

import jax
import numpy as np

from cmfjax import cmf
from cmfjax._io.files import Json
from cmfjax._numeric.stats import upper95
from cmfjax.cmf.encoder import router_layer
from cmfjax.cmf.genome import add_event
from cmfjax.cmf.hashing import hex64
from cmfjax.cmf.jsontext import short_float32
from cmfjax.cmf.status import Status, make_stale
from cmfjax.data import Row
from cmfjax.errors import InputError
from cmfjax.routing.decision import Outcome
from cmfjax.routing.descriptors import BACKBONE_CLASS, skills_hash
from cmfjax.routing.fitting.search import Fit
from cmfjax.routing.fitting.thresholds import NEAR_MISS


def figures(fit: Fit, names: Sequence[str]) -> Json:
    target, general = np.asarray(fit.held_out.target), fit.labels == 0
    in_scope, near = fit.labels > 0, fit.labels == NEAR_MISS
    hit, accepts = target == fit.labels, int((target[general] > 0).sum())
    novel = np.asarray(fit.held_out.outcome)[in_scope] == Outcome.NOVEL
    return {
        "set": "calibration",
        "n_in": int(in_scope.sum()),
        "n_general": int(general.sum()),
        "in_scope_recall": float(hit[in_scope].mean()),
        "false_accept": accepts / int(general.sum()),
        "false_accept_upper95": upper95(accepts, int(general.sum())),
        "n_near_miss": int(near.sum()),
        "near_miss_diverted": float((target[near] > 0).mean()) if near.any() else None,
        "temperature": short_float32(fit.temperature),
        "novelty_theta": short_float32(fit.novelty_theta),
        "target_fpr": short_float32(novel.mean()),
        "margin": short_float32(fit.margin),
        "per_skill": {
            name: {
                "n": int((fit.labels == row).sum()),
                "recall": float(hit[fit.labels == row].mean()),
            }
            for row, name in enumerate(names)
            if row
        },
        "phi_layer": fit.layer,
        "rank": max(len(descriptor.basis) for descriptor in fit.descriptors),
        "fitter": "cmfjax: trained descriptors, cross-validated",
        "phi_backend": jax.default_backend(),
    }


def misrouted(
    fit: Fit, names: Sequence[str], digests: Sequence[str], rows: Sequence[Row]
) -> list[Json]:
    errors, target = np.asarray(fit.held_out.errors), np.asarray(fit.held_out.target)
    by_digest, wanted = {row.digest: row for row in rows}, np.maximum(fit.labels, 0)
    return [
        {
            "file": row.file,
            "line": row.line,
            "prompt": row.prompt,
            "expect": names[wanted[sample]].lstrip("@"),
            "target": names[target[sample]].lstrip("@"),
            "score": float(errors[sample, 0] - errors[sample, 1:].min()),
        }
        for sample in np.flatnonzero(target != wanted).tolist()
        if (row := by_digest.get(digests[sample]))
    ]


def commit(
    file: cmf.CmfFile, fit: Fit, names: Sequence[str], spec: Json, measured: Json, evidence: Json
) -> list[str]:
    layer = max(fit.layer, 0)  # the format has no place for the encoder's -1
    stored = {name: d.to_json(layer) for name, d in zip(names, fit.descriptors, strict=True)}
    staled, moved = [], router_layer(file.header) != fit.layer

    def edit(header: Json) -> None:
        if header != file.header:
            raise InputError(f"{file.path} changed while the router was fitted; run this again")
        for skill in header["skills"]:
            if skill["id"] in stored:
                skill["selection"] = stored[skill["id"]]
            elif skill.get("kind") and skill.get("selection"):
                left_out = not Status.RETIRED.holds(skill)
                if left_out or moved:
                    del skill["selection"]
            if skill.get("kind"):
                origin = skill.get("origin")
                kept = origin if isinstance(origin, dict) else {"earlier": origin}
                skill["origin"] = kept | {"evidence": evidence}
            if make_stale(skill):
                staled.append(skill["id"])
        header["router"] = {
            "version": 2,
            "policy": "backbone_gated",
            "granularity": "request",
            "phi": spec | {"layer": layer},
            "base": stored[BACKBONE_CLASS],
            "margin": measured["margin"],
        }
        measured["skills_hash"] = hex64(skills_hash(header))
        header["router"] |= {"skills_hash": measured["skills_hash"], "measured": measured}
        calibration = {key: measured[key] for key in ("temperature", "novelty_theta", "target_fpr")}
        header["routing"] = calibration | {"samples": len(fit.labels)}
        detail = {key: measured[key] for key in ("fitted_skill", "skills_hash", "phi_layer")}
        add_event(header, "router_fitted", detail | {"stale_regate": staled})

    cmf.update_header(file.path, edit)
    return staled
