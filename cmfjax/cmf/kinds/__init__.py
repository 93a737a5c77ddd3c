"""The kinds of skill record. A new kind is one module here and one entry in `KINDS`."""

from cmfjax._io.files import Json
from cmfjax.cmf.kinds.experts import EXPERTS
from cmfjax.cmf.kinds.ffn import FFN
from cmfjax.cmf.kinds.kind import Kind
from cmfjax.cmf.kinds.labels import LABELS
from cmfjax.cmf.kinds.lookup import LOOKUP
from cmfjax.cmf.kinds.lora import LORA

KINDS = {kind.name: kind for kind in (FFN, EXPERTS, LOOKUP, LORA, LABELS)}


def kind_of(skill: Json) -> Kind:
    """A v1 record names no kind, and replaces tensors as an FFN skill does."""
    return KINDS[skill.get("kind") or FFN.name]
