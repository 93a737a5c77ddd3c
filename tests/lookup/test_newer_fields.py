"""What cortiq 0.8.54 may put in a table or a router."""

import pytest

from cmfjax import cmf
from cmfjax.routing import Lanes
from cmfjax.routing.descriptors import skills_hash
from tests.support import tables


@pytest.fixture
def edited(genome, tmp_path):
    path = tables.build_routed(genome, tmp_path)

    def lanes(pool="span_mean", **fields):
        def change(header):
            header["skills"][0]["lookup"] |= fields
            header["router"]["phi"]["pool"] = pool
            header["router"]["skills_hash"] = f"{skills_hash(header):016x}"

        cmf.update_header(path, change)
        return Lanes(path, include_quarantine=True)

    return lanes


def test_a_tables_own_margin_applies_if_it_is_stricter(edited):
    asked = [tables.asking("balsam fir")]
    [usual] = edited().decide(asked)
    margins = (0.0, 0.99 * usual.score, 1.01 * usual.score)
    assert [edited(route_margin=m).decide(asked)[0].skill for m in margins] == ["plants"] * 2 + [
        None
    ]


def test_a_keyless_table_answers_from_its_first_entry(edited):
    assert edited().decide(["Hello"], "plants")[0].skill is None
    assert edited(keyless=True).decide(["Hello"], "plants")[0].lookup.hit.match.entry == 0


def test_a_key_span_router_opens_and_is_refused_by_name(edited):
    [decision] = edited("key_span").decide([tables.asking("balsam fir")])
    assert decision.skill is None and "key_span" in decision.reason
