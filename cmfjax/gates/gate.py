"""What a gate is: something that measures a trial, and puts its result into words."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from cmfjax import cmf
from cmfjax._io.files import Json, StrPath
from cmfjax._io.progress import Progress, silent
from cmfjax.cmf.directory import is_trunk
from cmfjax.data import Row
from cmfjax.gates.fingerprint import Fingerprint
from cmfjax.model.loading import Loader
from cmfjax.model.settings import Settings
from cmfjax.routing import Decision, Lanes
from cmfjax.routing.fitting.thresholds import FALSE_ACCEPT_BOUND

Metric: TypeAlias = Callable[[str, Row], float]
"""Scores an answer to a row. Higher is better."""


def passed(report: Json) -> bool:
    """cortiq's reports put their verdicts in three different places."""
    verdict = report["gate"] if isinstance(report.get("gate"), dict) else report
    return verdict.get("g2_pass", verdict.get("pass")) is True


def gate_lanes(
    file: StrPath | cmf.CmfFile,
    include_quarantine: bool = False,
    packed: bool = False,
    frame: str | None = None,
) -> Lanes:
    """Lanes in which no environment variable can switch a record off, and the date is fixed."""
    loader = Loader(file, Settings.for_gates(packed), frame=frame, dated=False)
    return Lanes(loader, include_quarantine=include_quarantine)


def without_skills(lanes: Lanes, keep: Collection[str] = (), frame: str | None = None) -> Lanes:
    """G2's reference when the earlier file is not at hand: the trunk, and the records in `keep`."""
    file = lanes.file
    header = {k: v for k, v in file.header.items() if k not in ("skills", "router", "routing")}
    header |= {"skills": [file.skill(name) for name in keep]} if keep else {}
    tensors = {name: entry for name, entry in file.tensors.items() if keep or is_trunk(name)}
    return gate_lanes(
        replace(file, header=header, tensors=tensors), False, lanes.config.packed, frame
    )


def share_backbone(lanes: Lanes, other: Lanes) -> None:
    """Each loads its own file, and matrices that prove to have the same bits are held once."""
    lanes._loader.share_matrices(other._loader)


@dataclass(frozen=True)
class Sample:
    """Held-out rows, which are routed once however many gates read them."""

    lanes: Lanes
    rows: Sequence[Row]
    file_sha256: str | None = None
    progress: Progress = silent
    key_first: bool = True

    @cached_property
    def decisions(self) -> list[Decision]:
        prompts = [row.request for row in self.rows]
        return self.lanes.decide(prompts, progress=self.progress, key_first=self.key_first)


@dataclass(frozen=True)
class Trial:
    """A skill of the candidate file, and all that its gates measure it with."""

    general: Sample
    own: Sample
    skill: str
    reference: Lanes
    """The file before the skill was added."""
    false_accept_bound: float = FALSE_ACCEPT_BOUND
    identity_tokens: int = 4
    metric: str | Metric = "auto"
    previous: str | None = None
    """The version that the skill is to replace."""
    allow_worse: bool = False
    grown: Sequence[Row] | None = None
    """If it must be shown no worse than `previous`: held-out traffic, for that comparison alone."""
    min_score: float | None = None
    train_rows: Sequence[Row] = ()
    conversations: Sequence[Row] = ()
    """Held-out conversations whose last message, such as "And tomorrow?", training also had."""
    trust_sidecar: bool = True
    """Whether gates consult it. An audit has done so already, and survives a damaged one."""
    cache: Path | None = None
    """Where G2 may remember the reference's digests. An audit has none."""
    rows: int | None = None
    """Of G2's decoding steps, if not the default."""

    def __post_init__(self) -> None:
        share_backbone(self.candidate, self.reference)

    @property
    def candidate(self) -> Lanes:
        return self.general.lanes


@dataclass(frozen=True)
class Result:
    gate: "Gate"
    passed: bool
    fingerprint: Fingerprint | None
    report: Json
    """The figures, under the keys that commands print and files store."""

    @property
    def evidence(self) -> str:
        return self.gate.describe(self.report)

    @property
    def advice(self) -> str | None:
        return None if self.passed else self.gate.advise(self.report)

    def mismatch(self, current: Fingerprint, skill_id: str) -> str | None:
        """Why this says nothing about the skill as it is now, if so."""
        if (measured := self.fingerprint) is None:
            return "has no fingerprint, so nothing ties it to this file"
        if measured.trunk != current.trunk:
            return "was measured on another backbone"
        if measured.skills.get(skill_id) != current.skills[skill_id]:
            return f"was not measured on this version of {skill_id!r}"
        if self.gate.uses_router and measured.decision != current.decision:
            return "was measured with another router"
        return None


class Gate(ABC):
    name: str
    title: str
    """Its name in a report's verdicts, which programs read."""
    headline: str | None = None
    """What it shows, in words that need no manual."""
    command: str
    """The command that prints its report."""
    uses_router = False
    """Whether a refit of the router voids its results."""
    per_skill = True
    """Whether it measures one skill on its own examples, and not the file on general prompts."""
    needs_responses = False

    def run(self, trial: Trial) -> Result:
        return self.read(self.measure(trial))

    def read(self, report: Json) -> Result:
        return Result(
            self, passed(report), Fingerprint.from_json(report.get("fingerprint")), report
        )

    @abstractmethod
    def measure(self, trial: Trial) -> Json:
        """Its report, with `pass` and the candidate's `fingerprint`."""

    @abstractmethod
    def wrote(self, report: Json) -> bool:
        """Whether a user's file is its report. cortiq's formats do not name their gate."""

    @abstractmethod
    def describe(self, report: Json) -> str:
        """What it found, in one line."""

    @abstractmethod
    def advise(self, report: Json) -> str:
        """What to try after a failure."""

    def overrides(self, report: Json) -> Json:
        """The settings that made it easier to pass than it is by default."""
        return {}

    def flaw(self, report: Json, record: Json) -> str | None:
        """Why the report, though its fingerprint holds, is no evidence for `record`."""
        if record["id"] in (report.get("reference_skills") or []):
            return "used a reference file that already held the skill"
        if not self.per_skill and not self.uses_router:
            return None
        if report.get("status") != "measured":
            return f"has the status {report.get('status')}, not measured"
        if report.get("quality_of", report.get("expect")) not in (record["id"], "backbone", None):
            return "measured another skill"
        return None
