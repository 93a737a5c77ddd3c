"""Rewrite the `calls` data, whose responses are JSON text, as OpenAI tool-call rows.

python -m tools.datasets.calls_as_tools data OUT
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from cmfjax.data import read_examples

SPLITS = ("train", "calibration", "gate")


def definitions(calls):
    parameters = defaultdict(set)
    for call in calls:
        parameters[call["name"]].update(call["arguments"])
    schemas = {
        name: {"type": "object", "properties": {key: {"type": "string"} for key in sorted(keys)}}
        for name, keys in sorted(parameters.items())
    }
    return [
        {"type": "function", "function": {"name": n, "parameters": s}} for n, s in schemas.items()
    ]


def as_chat(row, tools):
    call = json.loads(row.response)
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
    calls = [{"id": f"call{row.line:05}", "type": "function", "function": function}]
    reply = {"role": "assistant", "content": None, "tool_calls": calls}
    messages = [{"role": "user", "content": row.prompt}, reply]
    return {"messages": messages, "tools": tools, "lang": row.lang, "src": row.src}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    rows = {split: read_examples(args.source / f"calls.{split}.jsonl") for split in SPLITS}
    tools = definitions(json.loads(row.response) for row in rows["train"])
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "tools.json").write_text(json.dumps(tools, indent=2))
    for split in SPLITS:
        lines = (json.dumps(as_chat(row, tools)) + "\n" for row in rows[split])
        (args.out / f"calls.{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
