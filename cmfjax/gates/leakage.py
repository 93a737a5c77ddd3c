"""Refusing gate prompts that training or calibration has seen."""

from collections.abc import Sequence

from cmfjax.cmf import CmfFile
from cmfjax.data import Row
from cmfjax.data.rows import stored_digests
from cmfjax.data.splits import refuse_reuse
from cmfjax.errors import InputError
from cmfjax.routing.evidence import Evidence


def router_report(file: CmfFile) -> dict[str, object]:
    measured = (file.header.get("router") or {}).get("measured")
    return measured if isinstance(measured, dict) else {}


def refuse_leaks(file: CmfFile, rows: Sequence[Row], prompts_sha256: str | None) -> bool:
    """Return whether each prompt could be checked. Without the sidecar, only whole files can."""
    for key in ("general_sha256", "in_sha256"):
        if prompts_sha256 and str(router_report(file).get(key)).lower() == prompts_sha256:
            raise InputError(
                f"{rows[0].file} is the router's calibration set (router.measured.{key}); "
                "a gate needs prompts that were not used before"
            )
    evidence = Evidence.of(file)
    if evidence is not None:
        refuse_reuse(rows, evidence.used, stored=True)
    return evidence is not None


def require_gate_rows(evidence: Evidence, names: Sequence[str]) -> None:
    """A refit takes every active skill out of service until it is gated on these again."""
    for name in names:
        if not unused_gate_rows(evidence, name):
            raise InputError(
                f"the evidence holds no gate prompts for {name!r}, so it cannot be gated again "
                "after a refit; use route-fit, route-eval and skill-gate"
            )


def unused_gate_rows(evidence: Evidence, name: str) -> list[Row]:
    """A class's stored gate prompts, less any that a version which replaced it trained on."""
    used = evidence.used
    return [row for row in evidence.classes[name].gate_rows if used.isdisjoint(stored_digests(row))]
