"""Every command and Python example of the manual runs, as released and as it is today."""

import shutil
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from tests.support import manuals
from tests.support.pages import Reader, write_stand_ins

TUTORIALS = ("docs/tutorials/labels.md", "docs/tutorials/calls.md")
MARKS = {
    "docs/guides/export.md": pytest.mark.llama,
    "docs/guides/traces.md": pytest.mark.transformers,
}
PRINTED = {
    "docs/guides/conversations.md": '"target": "bikes"',
    "docs/guides/guard.md": "the measurement 'held_out' was 1.642",
    "docs/guides/jax.md": "['orders', 'backbone']",
    "docs/guides/serve.md": '"label":"n"',
    "docs/guides/tables.md": "A noble gas.",
    "docs/guides/traces.md": "first divergence: layer 0, embedding",
    "docs/tutorials/growing.md": "shop-v2: active",
}
NOW, THEN = manuals.current()["pages"], manuals.released()["pages"]
PAGES = [
    pytest.param(page, blocks, id=page + edition, marks=MARKS.get(page, ()))
    for edition, pages in (("", NOW), (" as released", THEN))
    for page, blocks in pages.items()
    if (NOW.get(page) != blocks if edition else page not in TUTORIALS)
]


@pytest.fixture(scope="module")
def after_the_tutorials(checkpoint, lesson, tmp_path_factory):
    """A folder with the files that they make, which the other pages use."""
    folder = tmp_path_factory.mktemp("tutorials")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(manuals.ROOT))
        write_stand_ins(lesson)
        for page in TUTORIALS:
            with Reader(checkpoint) as reader:
                reader.follow(NOW[page])
    assert reader.names["call"].function.name == "order"
    return folder


@pytest.mark.parametrize(("page", "blocks"), PAGES)
def test_a_page(after_the_tutorials, checkpoint, tmp_path, monkeypatch, capfd, page, blocks):
    monkeypatch.chdir(shutil.copytree(after_the_tutorials, tmp_path / "work"))
    monkeypatch.setenv("PYTHONPATH", str(manuals.ROOT))
    monkeypatch.delitem(sys.modules, "judges", raising=False)
    Path("demo").mkdir()
    shutil.copy("orders.cmf", "demo")
    for taught in Path().glob("*.cmf") if page in TUTORIALS else ():
        taught.unlink()
    with Reader(checkpoint) as reader:
        reader.follow(blocks)
    assert PRINTED.get(page, "") in "".join(capfd.readouterr())
