"""A round's rows as a roster of training views: traffic as episodes, the first examples as anchors.

Admission checks each view and gives the set one identity, and selection gathers what trains.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from cmfjax._io.files import sha256_json
from cmfjax.data import Row
from cmfjax.data.conversations import context
from cmfjax.model.chat.frame import Frame
from cmfjax.training import strict
from cmfjax.training.strict.records import ROSTER_ROW

# Every view is as wide as the widest, so each holds a text's start, and a digest for the rest.
_PROMPT_TOKENS, _REPLY_TOKENS, _DIGEST_TOKENS = 24, 8, 3


def select_rows(
    frame: Frame, episodes: Sequence[Row], anchors: Sequence[Row], most: int
) -> tuple[list[Row], str]:
    """Every anchor and the first `most` episodes; and the roster's identity."""
    by_view = [{_view(frame, row): row for row in rows} for rows in (episodes, anchors)]
    roster = strict.build_roster(*by_view)
    rows, count = [row for own in by_view for row in own.values()], len(by_view[0])
    wanted = jnp.asarray(np.r_[count : len(rows), : min(most, count)], jnp.int32)
    ports = strict.select(roster, strict.coordinates(), rows=wanted)
    assert ports.status == strict.Status.OK
    gathered = ROSTER_ROW.small(ports.roster_rows, "ordinal").tolist()
    return [rows[ordinal] for ordinal in gathered], roster.identity.hex()


def _view(frame: Frame, row: Row) -> tuple[tuple[int, ...], tuple[int, ...]]:
    whole = sha256_json([context(row.request), row.prompt, row.response, row.by, row.line])
    digest = [int(whole[7 * n : 7 * n + 7], 16) for n in range(_DIGEST_TOKENS)]
    prompt, reply = map(frame.encode_plain, (row.prompt, row.response or ""))
    return (*prompt[:_PROMPT_TOKENS],), (*reply[:_REPLY_TOKENS], *digest)
