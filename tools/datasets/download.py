"""Download the public data behind the manual's figures, and write the files that configs/ reads.

    python -m tools.datasets.download [NAME ...] [--out data] [--source URL]

NAME is the start of a file's name, such as `banking`; the default is every file. `public_rows.json`
says which upstream rows each file holds, and its SHA-256.
docs/reference/datasets.md has the credits and licences.
"""

import argparse
import csv
import hashlib
import io
import json
import sys
import unicodedata
import urllib.request
from functools import cache
from pathlib import Path

from cmfjax._io.files import publish

SOURCE = "https://raw.githubusercontent.com"
ROWS = Path(__file__).with_name("public_rows.json")
BANKING = "PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data"
SNIPS = "sonos/nlu-benchmark/b86ac7f1577868c42158d0dec77db50956046696/2017-06-custom-intent-engines"
CLINC = "clinc/oos-eval/828f8093932c8fe6ca7936c3d2e52903b1c523de/data/data_full.json"
XQUAD = "google-deepmind/xquad/7d30520c717524000f0d9d2f9c10a069acd9d285"
NQ = "google-research-datasets/natural-questions/fb26a3073b1fe636c97302890a27b491d6530130"
GSM8K = "openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c"
SELF_INSTRUCT = "yizhongw/self-instruct/0b26ccaa415992100fa32df62d41b994cf928e23"
E2E = "tuetschek/e2e-dataset/ab0d967dd5729ce455ef14ba9ffafc456a335264/devset.csv"
ISSUES = "nlbse2024/issue-report-classification/2927bc67eb42db8affd16eaf3e5a6d74f3063961/data"
BANKING77 = {f"banking77.{part}.csv": f"{BANKING}/{part}.csv" for part in ("train", "test")}
UNCHANGED = BANKING77 | {"clinc150.json": CLINC}
UNCHANGED |= {f"issues.{part}.csv": f"{ISSUES}/issues_{part}.csv" for part in ("train", "test")}
TOOLS = {
    "AddToPlaylist": "add_to_playlist",
    "BookRestaurant": "book_restaurant",
    "PlayMusic": "play_music",
}
# Every other slot of a weather question names a place.
WEATHER_SLOTS = {
    "condition_description": "ask",
    "condition_temperature": "ask",
    "timeRange": "time",
    "spatial_relation": "range",
}


def tidy(text):
    return " ".join(unicodedata.normalize("NFC", text).split())


def row(prompt, src, response=None, lang="en"):
    return {"prompt": prompt, "response": response, "lang": lang, "src": src}


def banking(get):
    texts = (get(path).decode() for path in BANKING77.values())
    records = (r for text in texts for r in csv.DictReader(io.StringIO(text, newline="")))
    return [row(tidy(r["text"]), "banking77", r["category"]) for r in records]


def snips(get, intent):
    rows = []
    for name in (f"train_{intent}_full", f"validate_{intent}"):
        # One request, which no file holds, is not valid UTF-8.
        text = get(f"{SNIPS}/{intent}/{name}.json").decode(errors="replace")
        for request in json.loads(text)[intent]:
            spans = request["data"]
            slots = [(span["entity"], tidy(span["text"])) for span in spans if "entity" in span]
            if intent == "GetWeather":
                response = "; ".join(f"{WEATHER_SLOTS.get(k, 'place')}={v}" for k, v in slots)
            else:
                call = {"name": TOOLS.get(intent), "arguments": dict(slots)}
                response = json.dumps(call, ensure_ascii=False)
            rows.append(row(tidy("".join(span["text"] for span in spans)), "snips", response))
    return rows


def clinc(get):
    pairs = (pair for part in json.loads(get(CLINC)).values() for pair in part)
    return [row(tidy(text), "clinc150" + "-oos" * (intent == "oos")) for text, intent in pairs]


def xquad(get, lang):
    articles = json.loads(get(f"{XQUAD}/xquad.{lang}.json"))["data"]
    asked = (q for article in articles for part in article["paragraphs"] for q in part["qas"])
    return [row(tidy(q["question"]), "xquad", lang=lang) for q in asked]


def json_lines(get, path):
    return [json.loads(line) for line in get(path).splitlines()]


def nq(get):
    lines = json_lines(get, f"{NQ}/nq_open/NQ-open.dev.jsonl")
    return [row(tidy(line["question"]), "nq-open") for line in lines]


def gsm8k(get):
    lines = json_lines(get, f"{GSM8K}/grade_school_math/data/train.jsonl")
    return [row(tidy(line["question"]), "gsm8k") for line in lines]


def self_instruct(get):
    files = ("data/seed_tasks.jsonl", "human_eval/user_oriented_instructions.jsonl")
    tasks = (task for name in files for task in json_lines(get, f"{SELF_INSTRUCT}/{name}"))
    parts = ((task["instruction"], task["instances"][0]["input"]) for task in tasks)
    return [row("\n\n".join(pair).strip(), "self-instruct") for pair in parts]


def e2e(get):
    records = csv.DictReader(io.StringIO(get(E2E).decode(), newline=""))
    return [row(tidy(r["mr"]), "e2e", tidy(r["ref"])) for r in records]


POOLS = {f.__name__: f for f in (banking, snips, clinc, xquad, nq, gsm8k, self_instruct, e2e)}


def as_written(name, upstream):
    """A neighbour's intent is its `src`, and only a skill's rows have a response."""
    if name.startswith("banking-neighbours"):
        upstream = upstream | {"src": upstream["response"]}
    answered = name.split(".")[0] in ("banking", "weather", "calls", "restaurants")
    kept = {key: value for key, value in upstream.items() if answered or key != "response"}
    return json.dumps(kept, ensure_ascii=False) + "\n"


def prepare(names, out, source):
    @cache
    def get(path):
        try:
            with urllib.request.urlopen(f"{source.rstrip('/')}/{path}", timeout=60) as reply:
                return reply.read()
        except OSError as error:
            sys.exit(f"cannot download {path} from {source}: {error}")

    @cache
    def pool(name):
        kind, *arguments = name.split("/")
        return POOLS[kind](get, *arguments)

    files = json.loads(ROWS.read_text())
    if unknown := [name for name in names if not any(file.startswith(name) for file in files)]:
        sys.exit(f"no file starts with {unknown[0]!r}; there are {', '.join(files)}")
    out.mkdir(parents=True, exist_ok=True)
    for name, listed in files.items():
        if names and not name.startswith(tuple(names)):
            continue
        if name in UNCHANGED:
            data = get(UNCHANGED[name])
        else:
            # Several pools take turns in one file, so a row is "which pool:which of its rows".
            places = (map(int, place.split(":")) for place in listed["rows"].split())
            rows = (pool(listed["pools"][which])[index] for which, index in places)
            data = "".join(as_written(name, upstream) for upstream in rows).encode()
        if hashlib.sha256(data).hexdigest() != listed["sha256"]:
            sys.exit(f"{name} came out differently: {source} does not hold the pinned data")
        with publish(out / name) as stream:
            stream.write(data)
        print(out / name)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[2] / "data")
    parser.add_argument("--source", default=SOURCE, help="holds OWNER/REPOSITORY/COMMIT/PATH")
    args = parser.parse_args()
    prepare(args.names, args.out, args.source)


if __name__ == "__main__":
    main()
