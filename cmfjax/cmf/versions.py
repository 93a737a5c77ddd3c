"""Which records are versions of one skill."""

from cmfjax.cmf.reader import CmfFile
from cmfjax.cmf.records import origin_field
from cmfjax.cmf.status import Status


def predecessor(file: CmfFile, skill_id: str) -> str | None:
    replaced, ids = origin_field(file.skill(skill_id), "replaces"), list(file.skills)
    return replaced if replaced in ids[: ids.index(skill_id)] else None


def first_version(file: CmfFile, skill_id: str) -> str:
    while earlier := predecessor(file, skill_id):
        skill_id = earlier
    return skill_id


def current_id(file: CmfFile, name: str) -> str:
    """The id that a skill was first given stays its name, whichever version is in service."""
    if not Status.RETIRED.holds(file.skill(name)):
        return name
    ranked = (
        other
        for other, record in file.skills.items()
        if record.get("selection") and not Status.RETIRED.holds(record)
    )
    return next((other for other in ranked if first_version(file, other) == name), name)
