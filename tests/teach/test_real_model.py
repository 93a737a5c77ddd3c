"""The main job on SmolLM2, with the default method, judged on requests that it never saw."""

import pytest

from cmfjax.data import builtin
from tests.support import peers, tiny

REQUESTS = {
    "There is a thorn in my back tyre and it went flat overnight": "tyres",
    "The brake pads squeal and the lever pulls to the bar": "brakes",
    "My chain skips when I shift into the lowest gear": "gears",
    "Two spokes snapped and the rim wobbles": "wheels",
    "My hands go numb on long rides, is the saddle too high?": "fit",
}
OTHERS = ["Who wrote Hamlet?", "What is the capital of France?"]


@pytest.mark.real
def test_smollm2_learns_to_sort_a_bicycle_shops_requests(smollm2, lesson, tmp_path, cli):
    examples, out = builtin.BICYCLE, tmp_path / "bicycle.cmf"
    # Short general prompts, or G2 would take twice as long.
    general = ["--general", lesson["general"], "--general-gate", lesson["general_gate"]]
    flags = ["--model", smollm2, "--id", "bicycle", "--examples", examples, "--out", out]
    report = cli("teach", "--encoder", peers.MINILM, *flags, *general, "--json").json
    assert (report["method"]["name"], report["status"]) == ("labels", "active"), report["verdicts"]

    prompts = tiny.write_jsonl(tmp_path / "asked.jsonl", [*REQUESTS, *OTHERS])
    asked = ["--prompts-jsonl", prompts, "--greedy", "-n", 24, "--json"]
    *own, hamlet, paris = cli("run", out, *asked).json
    assert [(r["target"], r["text"]) for r in own] == [("bicycle", t) for t in REQUESTS.values()]
    assert "Shakespeare" in hamlet["text"] and "Paris" in paris["text"]
    untaught = cli("run", smollm2, *asked).json[-2:]
    assert [r["text"] for r in untaught] == [hamlet["text"], paris["text"]]
