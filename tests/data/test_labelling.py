"""Responses as labels, and a message as passages."""

import pytest

from cmfjax.data import Row
from cmfjax.data.labelling import Labelling
from cmfjax.data.passages import passages


def rows_of(*responses):
    return [Row(f"prompt {n}", response) for n, response in enumerate(responses)]


def test_spellings_of_one_label():
    rows = rows_of("billing ", "Billing", "BILLING", "Billing", "Lost  card", "lost\xa0card\u200b")
    labelling = Labelling.of(rows)
    assert labelling == Labelling(("Billing", "Lost  card"))
    assert labelling.other_spellings(rows)["Billing"] == ["BILLING", "billing"]
    assert labelling.targets(rows).sum(0).tolist() == [4, 2]
    assert (labelling.tidy(" bIlling"), labelling.tidy("Other")) == ("Billing", "Other")


def test_a_stored_skill_that_tells_two_spellings_apart_still_does():
    assert [*map(Labelling(("MB", "Mb")).tidy, ("MB", "Mb"))] == ["MB", "Mb"]


@pytest.mark.parametrize(
    ("responses", "asked", "written"),
    [
        (("bug", "ui", "bug; ui", "docs; UI", "docs"), "UI;docs;bug", "bug; docs; ui"),
        (("bug", "ui", "bug,ui"), "ui, bug", "bug,ui"),
        (("bug", "ui", "bug | ui"), "ui|bug", "bug | ui"),
        (("bug", "ui", "bug\nui"), "ui\nbug", "bug\nui"),
        (('["bug"]', '["bug", "ui"]', "[]"), '["UI","bug"]', '["bug", "ui"]'),
        (('["bug"]', '["bug", "ui"]', "[]"), "[ ]", "[]"),
    ],
)
def test_several_labels(responses, asked, written):
    assert Labelling.of(rows_of(*responses)).tidy(asked) == written


@pytest.mark.parametrize(
    "responses",
    [
        ("Returns, refunds", "Billing", "Delivery"),
        ("Yes, of course.", "Yes, later.", "No."),
        ('["up", "up"]', '["up"]', '["left", "up", "left"]'),
        ('["a", "b"]', '["b", "a"]'),
        ("time=now; place=Maine", "place=Ohio", "ask=rain; time=noon"),
    ],
)
def test_what_only_looks_like_several_labels(responses):
    assert Labelling.of(rows_of(*responses)) == Labelling(
        tuple(sorted(responses, key=str.casefold))
    )


def test_passages():
    wrapped = "My parcel was meant to arrive on Monday, e.g. by noon, but\nit never came."
    letter = f"Dear all,\n\n{wrapped} Where is it?\n--\nThanks\nThe front desk"
    assert passages(letter) == ["Dear all,", wrapped, "Where is it?", "Thanks", "The front desk"]
    many = " ".join(f"Line {n}." for n in range(1000))
    assert len(passages(many)) <= 64 and " ".join(passages(many)) == many
