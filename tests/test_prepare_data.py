"""The download of the public data, from a local copy."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from cmfjax.teach import TeachConfig
from tools.datasets import download as prepare_data
from tools.datasets.download import prepare

LISTED = json.loads(prepare_data.ROWS.read_text())
ROOT = Path(__file__).parents[1]


@pytest.fixture
def mirror(shared, tmp_path):
    for name, path in prepare_data.BANKING77.items():
        (tmp_path / "mirror" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(shared / "prompts" / name, tmp_path / "mirror" / path)
    return tmp_path / "mirror"


def test_the_banking_files_come_out_byte_for_byte(shared, mirror, tmp_path):
    prepare(["banking"], tmp_path / "data", mirror.as_uri())
    made = [*(tmp_path / "data").iterdir()]
    assert len(made) == 7
    assert all(file.read_bytes() == (shared / "prompts" / file.name).read_bytes() for file in made)


def test_every_listed_hash_is_that_of_the_measured_file(shared):
    def measured(name):
        if (whole := name.replace("outside", "general").replace("unseen", "gate")) == name:
            return (shared / "prompts" / name).read_bytes()
        places = LISTED[whole]["rows"].split()
        lines = dict(zip(places, measured(whole).splitlines(keepends=True), strict=True))
        return b"".join(lines[place] for place in LISTED[name]["rows"].split())

    others = prepare_data.UNCHANGED.keys() - prepare_data.BANKING77.keys()
    for name in LISTED.keys() - {"restaurants.jsonl", *others}:
        assert hashlib.sha256(measured(name)).hexdigest() == LISTED[name]["sha256"], name


def test_a_description_is_the_response_to_its_attributes():
    stored = b'mr,ref\r\n"name[Aromi], area[riverside]",Aromi is  by the river.\r\n'
    [row] = prepare_data.e2e(lambda path: stored)
    written = json.loads(prepare_data.as_written("restaurants.jsonl", row))
    assert written["prompt"] == "name[Aromi], area[riverside]"
    assert written["response"] == "Aromi is by the river."


def test_other_data_or_none_writes_nothing(mirror, tmp_path):
    changed = mirror / prepare_data.UNCHANGED["banking77.train.csv"]
    changed.write_bytes(changed.read_bytes().replace(b" card ", b" cart "))
    for name, cause in {
        "banking.gate": "does not hold the pinned data",
        "weather": "cannot download sonos/",
        "wether": "no file starts with 'wether'",
    }.items():
        with pytest.raises(SystemExit, match=cause):
            prepare([name], tmp_path / "data", mirror.as_uri())
    assert not [*(tmp_path / "data").iterdir()]


@pytest.mark.parametrize(
    ("intent", "slot", "response"),
    [
        ("GetWeather", "city", "place=Ålesund; time=noon"),
        (
            "PlayMusic",
            "album",
            '{"name": "play_music", "arguments": {"album": "Ålesund", "timeRange": "noon"}}',
        ),
    ],
)
def test_slots_become_a_response(intent, slot, response):
    spans = [{"text": "Ålesund ", "entity": slot}, {"text": " at "}]
    spans.append({"text": "noon", "entity": "timeRange"})
    stored = json.dumps({intent: [{"data": spans}]}).encode()
    first, _ = prepare_data.snips(lambda path: stored, intent)
    assert (first["prompt"], first["response"]) == ("Ålesund at noon", response)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/teach-*.toml")), ids=lambda p: p.stem)
def test_a_config_reads_only_what_a_clone_has_or_downloads(path):
    settings = vars(TeachConfig.load(path, {}))
    for name, file in settings.items():
        if isinstance(file, Path) and name != "out":
            place = file.resolve().relative_to(ROOT)
            assert place.name in LISTED if place.parts[0] == "data" else file.exists()
