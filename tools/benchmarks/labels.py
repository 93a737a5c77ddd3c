"""Score the label head beside all-MiniLM-L6-v2 with logistic regression, with no router or gate.

    python -m tools.benchmarks.labels data/banking77.{train,test}.csv --response-column category

The head is fitted as `teach` fits it. Both sides choose their settings by cross-validation.
"""

import argparse
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import transformers
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from cmfjax.cli.runtime import configure_jax
from cmfjax.data import Columns, read_examples
from cmfjax.data.rows import shuffled
from cmfjax.model import bf16_compute, convert, load
from cmfjax.model.linear.narrow import has_bf16_units
from cmfjax.routing import LabelHead, classify
from cmfjax.routing.fitting.widening import SKILL_VARIANTS, readable_variants
from cmfjax.routing.labels.spelling import spelling_features
from cmfjax.routing.phi import compute_phi, phi_spec
from cmfjax.skills.labels.fitting import fit_head
from cmfjax.skills.labels.record import state_layers
from cmfjax.teach.inputs import ROUTER_PROMPTS
from tools.support.timing import describe_machine

PEER, COVERAGE = "sentence-transformers/all-MiniLM-L6-v2", 0.906


def ours(source, train, texts):
    """The labels, and each text's probabilities."""
    with tempfile.TemporaryDirectory() as folder:
        convert(source, path := Path(folder, "model.cmf"))
        with bf16_compute() if has_bf16_units() else nullcontext():
            model = load(path, frame="classic")
        prefix, layers = phi_spec(model.frame, 0)["prefix_ids"], state_layers(model.config.layers)
        variants = readable_variants(
            model, prefix, shuffled(train)[:ROUTER_PROMPTS], SKILL_VARIANTS
        )
        known = [row.prompt for row in train] + [variant.text for variant in variants]
        states = np.concatenate([*compute_phi(model, known + texts, layers, prefix).values()], 1)
    fitted = fit_head(train, states[: len(known)], len(texts), variants=variants)
    spelling = spelling_features(texts, fitted.settings["buckets"]).toarray()
    shares, _ = classify(LabelHead(**fitted.tensors), states[len(known) :], spelling)
    return np.array(fitted.settings["names"]), np.asarray(shares)


@torch.inference_mode()
def _embeddings(texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(PEER)
    model, order = transformers.AutoModel.from_pretrained(PEER), np.argsort([*map(len, texts)])
    found = np.zeros((len(texts), model.config.hidden_size), np.float32)
    for rows in np.array_split(order, len(order) // 64 + 1):
        batch = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
        summed = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
        found[rows] = torch.nn.functional.normalize(summed).numpy()
    return found


def theirs(train, texts):
    x = _embeddings([row.prompt for row in train] + texts)
    search = GridSearchCV(LogisticRegression(max_iter=300), {"C": [10, 30, 100]}, cv=3)
    search.fit(x[: len(train)], [row.response for row in train])
    return search.classes_, search.predict_proba(x[len(train) :])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--response-column")
    args = parser.parse_args()
    configure_jax()
    columns = Columns(response=args.response_column)
    train, test = read_examples(args.train, columns), read_examples(args.test, columns)
    texts, wanted = [row.prompt for row in test], np.array([row.response for row in test])
    print(describe_machine(torch), f"{len(train)} examples, {len(test)} to test", sep="\n")
    sides = {"cmfjax": lambda: ours(args.model, train, texts), PEER: lambda: theirs(train, texts)}
    for name, side in sides.items():
        start = time.process_time()
        labels, shares = side()
        right = (labels[shares.argmax(1)] == wanted)[np.argsort(-shares.max(1))]
        surest = right[: round(COVERAGE * len(right))]
        scores = f"{right.mean():.3f}; {surest.mean():.3f} on the surest {COVERAGE}"
        print(f"{name}: {scores}; {time.process_time() - start:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
