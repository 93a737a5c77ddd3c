"""Write the files for the examples of learning from rewards: how many does a message ask for?

python -m tools.datasets.counts FOLDER
"""

import json
import sys
from pathlib import Path

from cmfjax.data import builtin, read_examples
from cmfjax.data.answers import written_calls
from cmfjax.data.rows import shuffled
from cmfjax.data.splits import split


def count_row(row):
    count = json.loads(written_calls(row.response).tool_calls[0].arguments)["count"]
    return {"prompt": f"{row.prompt}\nHow many? Give only the number.", "response": str(count)}


def main(folder):
    parts = split(read_examples(builtin.ORDERS), {"gate": 0.1}, "train")
    sets = {name: map(count_row, shuffled(rows)) for name, rows in parts.items()}
    for name, rows in builtin.general_splits().items():
        sets[f"general.{name}"] = ({"prompt": row.prompt} for row in rows)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, rows in sets.items():
        text = "".join(json.dumps(row) + "\n" for row in rows)
        Path(folder, f"{name}.jsonl").write_text(text, "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
