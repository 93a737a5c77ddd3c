"""A view with its provenance, and the rules that admit one row."""

import enum
from dataclasses import astuple, dataclass, fields

from cmfjax.training.strict.domain import Domain
from cmfjax.training.strict.fields import (
    NO_DIGEST,
    digest,
    encode,
    require,
    require_digests,
    require_words,
)
from cmfjax.training.strict.topology import validate_natively, validate_view
from cmfjax.training.strict.views import View, parse_view


class Basis(enum.IntEnum):
    EPISODE = 1
    LANGUAGE_ANCHOR = 2
    SYMBOLIC_ANCHOR = 3


class Transition(enum.IntEnum):
    PROPOSAL = 1
    RECOMPUTE = 2
    DRAIN = 3
    UPDATE = 4


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The execution that produced an episode, or a fresh one that may vouch for it.

    An episode's lineage is its predecessor's instance. The fields are in record order.
    """

    transition: Transition
    lineage_instance: bytes
    predecessor_instance: bytes
    predecessor_word: int
    predecessor_logical: bytes
    predecessor_state: bytes
    successor_instance: bytes
    successor_word: int
    successor_logical: bytes
    successor_state: bytes
    model_generation: int
    stream_serial: int
    family_id: int
    proposal: int
    model_geometry_digest: bytes
    model_numerical_digest: bytes

    def __post_init__(self) -> None:
        require(self.transition in list(Transition), f"unknown transition {self.transition!r}")
        require_digests(self, *(f.name for f in fields(self) if f.type is bytes))
        require_words(self, *(f.name for f in fields(self) if f.type is int))

    def to_bytes(self) -> bytes:
        return encode(1, *astuple(self))


@dataclass(frozen=True)
class TaskContent:
    query: bytes
    theory_program: bytes
    result: bytes

    def __post_init__(self) -> None:
        require_digests(self, "query", "theory_program", "result")


@dataclass(frozen=True, kw_only=True)
class Row:
    basis: Basis
    data: bytes
    identity: bytes
    bytes_identity: bytes
    content_identity: bytes
    data_manifest: bytes
    mask_policy: bytes
    training_seed: str
    origin: Origin | None = None
    task_content: TaskContent | None = None

    def __post_init__(self) -> None:
        require(self.basis in list(Basis), f"unknown basis {self.basis!r}")
        digests = ("identity", "bytes_identity", "content_identity", "data_manifest", "mask_policy")
        require_digests(self, *digests)

    @classmethod
    def of(
        cls,
        view: View,
        domain: Domain,
        *,
        origin: Origin | None = None,
        task_content: TaskContent | None = None,
        manifest: int = 0,
    ) -> "Row":
        """An episode with `origin`, a symbolic anchor with `task_content`, or a language anchor."""
        anchor = Basis.SYMBOLIC_ANCHOR if task_content else Basis.LANGUAGE_ANCHOR
        data = view.to_bytes()
        return cls(
            basis=Basis.EPISODE if origin else anchor,
            data=data,
            identity=view.identity,
            bytes_identity=digest(data),
            content_identity=digest(view.source_identity, origin.to_bytes() if origin else b""),
            data_manifest=domain.manifests[manifest].identity,
            mask_policy=domain.mask_policy,
            training_seed=domain.training_seed,
            origin=origin,
            task_content=task_content,
        )


def admit_row(row: Row, domain: Domain, check_columns: bool) -> View:
    view = parse_view(row.data)
    (validate_view if check_columns else validate_natively)(view, domain)
    answered = view.answer_start < view.source_length
    episode, symbolic = row.basis == Basis.EPISODE, row.basis == Basis.SYMBOLIC_ANCHOR
    manifests = [manifest.identity for manifest in domain.manifests]
    rules = {
        "its mask_policy is not the domain's": row.mask_policy == domain.mask_policy,
        "its training_seed is not the domain's": row.training_seed == domain.training_seed,
        "its data_manifest is not in the domain": row.data_manifest in manifests,
        "an episode needs an origin": row.origin or not episode,
        "its lineage_instance is not its predecessor_instance": (
            not row.origin or row.origin.lineage_instance == row.origin.predecessor_instance
        ),
        "an anchor cannot have an origin": episode or not row.origin,
        "a symbolic anchor needs task_content": row.task_content or not symbolic,
        "only a symbolic anchor has task_content": symbolic or not row.task_content,
        "its identity is not the one in its bytes": row.identity == view.identity,
        "its bytes do not hash to bytes_identity": digest(row.data) == row.bytes_identity,
        "its source identity is zero": view.source_identity != NO_DIGEST,
        "its content_identity is zero": row.content_identity != NO_DIGEST,
        "an anchor needs an answer": episode or answered or not check_columns,
    }
    for fault, holds in rules.items():
        require(holds, fault)
    return view
