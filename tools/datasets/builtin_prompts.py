"""Print, as JSONL, the built-in general prompts that `teach` fits a router on."""

import json

from cmfjax.data.builtin import general_splits

if __name__ == "__main__":
    for row in general_splits()["calibration"]:
        print(json.dumps({"prompt": row.prompt, "lang": row.lang, "src": row.src}))
