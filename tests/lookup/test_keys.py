import pytest

from cmfjax.routing.lookup.candidates import exact_candidates
from cmfjax.routing.lookup.fields import asked_field, excerpt, first_sentence
from cmfjax.routing.lookup.words import is_strong, key_hash, key_words, stem


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("  Abies—BALSAMEA! ", "abies balsamea"),
        ("Cafe\u0301 Æø ß İ", "cafe æø ß i"),
        ("ро\u0301маш\u00adка ёж йод", "ромашка ёж йод"),
        ("ΟΔΟΣ", "οδοσ"),
        ("Ⓐ一½_x", "ⓐ一½ x"),
    ],
)
def test_normalisation(text, key):
    assert " ".join(key_words(text)) == key


def test_published_hashes():
    assert key_hash(["abies", "balsamea"]) == 0x3FA894E12D37CEA1
    assert key_hash(["ромашка", "аптечная"]) == 0x99BF63AE32C75CCA


@pytest.mark.parametrize(
    ("key", "strong"),
    [("balsam fir", True), ("fir", False), ("st john", False), ("vitamin b12 pill", False)],
)
def test_strength(key, strong):
    assert is_strong(key.split()) is strong


@pytest.mark.parametrize(
    ("word", "stemmed"),
    [
        ("berries", "berri"),
        ("berry", "berri"),
        ("bushes", "bush"),
        ("roses", "rose"),
        ("lotus", "lotus"),
        ("firs", "firs"),
        ("b12s9", "b12s9"),
        ("ромашками", "ромашк"),
        ("аптечной", "аптечн"),
        ("чая", "чая"),
    ],
)
def test_stems(word, stemmed):
    assert stem(word) == stemmed


def test_parentheses_come_first_then_binomials_then_long_phrases():
    tried = [" ".join(words) for words in exact_candidates("is Picea abies, (a (Pinus) ok")]
    assert tried[:4] == ["pinus", "a pinus", "picea abies", "is picea abies a"]


def test_fields():
    fields = {
        "family": "Pinaceae",
        "safety": " ",
        "uses": "Resin",
        "melting_point": "9",
        "point": "1",
    }
    assert asked_field("Which family, and what uses?", fields) == "family"
    assert asked_field("side effects and uses", fields) is None
    assert asked_field("list its melting points", fields) == "melting_point"


def test_excerpts():
    assert (
        first_sentence("A. alba, per C. Linnaeus, is a fir. It is tall.")
        == "A. alba, per C. Linnaeus, is a fir."
    )
    assert first_sentence("word " * 60) == " ".join(["word"] * 48)
    assert excerpt("", "uses", " Resin ", "en") == "Uses: Resin"
    assert (
        excerpt("Хвойное дерево. Высокое.", "uses", "Смола", "ru")
        == "Хвойное дерево.\nПрименение: Смола"
    )
