"""A skill's status, and every way in which it changes.

A record is appended in quarantine. Gates make it active. A change to the router makes an active
record stale until G3 is measured again. A retired record stays in the file, and never runs.
"""

import enum

from cmfjax._io.files import Json
from cmfjax.errors import InputError


class Status(enum.StrEnum):
    QUARANTINE = "quarantine"
    ACTIVE = "active"
    STALE = "stale_regate"
    RETIRED = "retired"

    def holds(self, record: Json) -> bool:
        return record.get("status") == self


def requested(name: str) -> Status:
    """A status that a user may ask for. Only a change to the router makes a skill stale."""
    if name not in (Status.ACTIVE, Status.QUARANTINE, Status.RETIRED):
        raise InputError(f"unknown status {name!r}; choose active, quarantine or retired")
    return Status(name)


def set_gated(record: Json, status: Status, gate: Json) -> None:
    record |= {"status": status.value, "gate": gate}


def make_stale(record: Json) -> bool:
    """Routing has changed. Returns whether that took the record out of service."""
    was_active = Status.ACTIVE.holds(record)
    if was_active:
        record["status"] = Status.STALE.value
    return was_active


def retire(record: Json) -> None:
    """Another version takes its place, so it leaves the router too."""
    record["status"] = Status.RETIRED.value
    record.pop("selection", None)


def bring_back(record: Json) -> None:
    """Undo `retire`. The router must then be fitted and gated again."""
    record["status"] = Status.STALE.value


def restore(record: Json, earlier: Json) -> None:
    """Return to the state in an earlier header, whose router comes back with it."""
    record |= {key: earlier.get(key) for key in ("selection", "status", "gate")}
