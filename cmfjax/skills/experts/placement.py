"""Where a new expert sits: its descriptor, and the shell that keeps general tokens out of it."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from scipy.cluster.vq import kmeans2

from cmfjax.errors import InputError
from cmfjax.model.nn.resonance import Resonance


@dataclass(frozen=True)
class Placement:
    descriptors: Resonance
    sources: list[int]
    """For each new expert, the old one that served most of its tokens, to start from."""
    corpus_share: float
    general_share: float


def place_experts(
    old: Resonance,
    corpus: np.ndarray,
    general: np.ndarray,
    count: int,
    quantile: float,
    general_limit: float,
    worst_share: float,
) -> Placement:
    """Put `count` experts on that share of the corpus tokens which the old experts fit worst."""

    def best_old(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = np.asarray(old(jnp.asarray(tokens), "highest"))
        return scores.max(1), scores.argmax(1)

    (fit, served_by), (general_fit, _) = best_old(corpus), best_old(general)
    # Tokens of the chat frame are in general prompts too, and are never the corpus's own.
    shared = {token.tobytes() for token in general}
    own = np.flatnonzero([token.tobytes() not in shared for token in corpus])
    novel = own[fit[own] <= np.quantile(fit[own], worst_share)] if len(own) else own
    rank = old.bases.shape[1]
    if len(np.unique(corpus[novel], axis=0)) <= count * (rank + 1):
        raise InputError(f"the corpus has too few tokens of its own for {count} experts")
    cluster = kmeans2(corpus[novel].astype(np.float64), count, minit="++", seed=0)[1]
    groups = [novel[cluster == index] for index in range(count)]
    means = np.array([corpus[group].mean(0) for group in groups])
    bases = [
        np.linalg.eigh(np.cov(corpus[group].T, bias=True))[1].T[::-1][:rank] for group in groups
    ]
    unbounded = Resonance(
        jnp.asarray(means), jnp.asarray(np.array(bases)), jnp.zeros(count), jnp.full(count, jnp.inf)
    )
    on_corpus, on_general = (
        np.asarray(unbounded.errors(jnp.asarray(x))) for x in (corpus, general)
    )
    shells = []
    for expert in range(count):
        won = np.sort(on_corpus[-on_corpus[:, expert] > fit, expert])
        taken = np.sort(on_general[-on_general[:, expert] > general_fit, expert])
        shell = won[max(math.ceil(quantile * len(won)) - 1, 0)] if len(won) else np.float32(0)
        allowed = int(general_limit * len(general) / count)
        if len(taken) > allowed:
            shell = min(shell, taken[allowed] - 1e-4 * abs(taken[allowed]) - 1e-6)
        shells.append(shell)

    def share(errors: np.ndarray, to_beat: np.ndarray) -> float:
        return float(((errors <= np.array(shells)) & (-errors > to_beat[:, None])).any(1).mean())

    descriptors = Resonance(
        unbounded.means, unbounded.bases, unbounded.biases, jnp.asarray(np.array(shells))
    )
    sources = [int(np.bincount(served_by[group]).argmax()) for group in groups]
    return Placement(descriptors, sources, share(on_corpus, fit), share(on_general, general_fit))
