import json

import pytest

from tests.promises import interface


def test_nothing_public_disappears_and_every_addition_is_recorded():
    recorded, current = json.loads(interface.RECORD.read_text()), interface.describe()
    assert interface.breaks(recorded, current) == []
    assert current == recorded, "run `python -m tests.promises.interface`"


@pytest.mark.parametrize(
    ("current", "problems"),
    [
        ({"f": ["a", "b=", "c=", "*--flag=", "*new="]}, []),
        ({}, ["f: is gone"]),
        ({"f": ["a", "b="]}, ["f: --flag is gone"]),
        ({"f": ["a", "c=", "b=", "*--flag="]}, ["f: b has moved"]),
        ({"f": ["a", "*b=", "*--flag="]}, ["f: b has moved"]),
        ({"f": ["a", "b", "*--flag="]}, ["f: b is now required"]),
    ],
)
def test_each_kind_of_break_is_seen(current, problems):
    assert interface.breaks({"f": ["a", "b=", "*--flag="]}, current) == problems
