"""Growing a resonance-routed MoE: train experts, and append them as `expert_append`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cmfjax import cmf
from cmfjax._io.files import Json, StrPath
from cmfjax._io.progress import Progress, silent
from cmfjax.cmf.kinds import EXPERTS
from cmfjax.cmf.status import Status
from cmfjax.data import Row
from cmfjax.engine.reading import token_states
from cmfjax.errors import InputError
from cmfjax.model import Model, ModelConfig
from cmfjax.model.loading import Loader
from cmfjax.model.nn.forward import readout
from cmfjax.model.nn.resonance import Resonance
from cmfjax.model.nn.weights import Ffn, Moe, Weights
from cmfjax.model.packing import Example, window_for
from cmfjax.model.settings import Settings
from cmfjax.skills.activations import Frozen, freeze, top_layers
from cmfjax.skills.experts.placement import Placement, place_experts
from cmfjax.training.losses import labelled_mean, token_nll
from cmfjax.training.selection import shuffled_rows

_ROWS_A_STEP = 4


@dataclass(frozen=True)
class GrowthRecipe:
    layers: Sequence[int] | None = None
    """By default, the last layer that has experts."""
    experts: int = 1
    steps: int = 300
    learning_rate: float = 3e-4
    shell_quantile: float = 0.99
    general_share: float = 0.005
    """The most of the general tokens that a layer's new experts may win."""


def grow(
    path: StrPath,
    skill_id: str,
    corpus: Sequence[Row],
    general: Sequence[Row],
    recipe: GrowthRecipe,
    progress: Progress = silent,
) -> Json:
    """Train experts on `corpus` and append them, in quarantine. The trunk stays frozen."""
    file = cmf.open(path)
    model = Loader(file, Settings.for_gates()).load()
    layers = _check_growable(file, model, skill_id, recipe)
    frame = model.frame
    examples = [
        Example(frame.encode_prompt(r.request), frame.encode_reply(r.response or ""))
        for r in corpus
    ]
    asked = [frame.encode_prompt(row.request) for row in general]
    own, others = (
        token_states(model, ids, "ffn_norm", layers)
        for ids in ([e.inputs for e in examples], asked)
    )
    placements, start = {}, {}
    for layer in layers:
        moe = _moe(model.weights, layer)
        assert isinstance(moe.router, Resonance)
        # After the last layer nothing attends to a token, so only those that predict a reply count.
        last = layer == model.config.layers - 1
        useful = (
            states[len(example.prompt) - 1 if last else 0 :]
            for states, example in zip(own[layer], examples, strict=True)
        )
        placements[layer] = place_experts(
            moe.router,
            np.concatenate([*useful]),
            np.concatenate(others[layer]),
            recipe.experts,
            recipe.shell_quantile,
            recipe.general_share,
            worst_share=1.0 if last else 0.5,
        )
        sources = np.array(placements[layer].sources)
        start[layer] = jax.tree.map(lambda leaf, sources=sources: leaf[sources], moe.experts)
        start[layer] = jax.tree.map(_trainable, start[layer])

    rows = freeze(model, examples, window_for(examples), layers[0], progress)
    descriptors = {layer: placement.descriptors for layer, placement in placements.items()}
    trained, losses = _train(
        model.config, recipe.steps, recipe.learning_rate, model.weights, descriptors, start, rows
    )
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(trained)):
        raise InputError("training diverged, so nothing was appended; lower the learning rate")
    _append(file, skill_id, recipe, placements, trained)
    return {
        "file": str(path),
        "id": skill_id,
        "status": Status.QUARANTINE.value,
        "loss_first": float(losses[0]),
        "loss_last": float(losses[-1]),
        "layers": {
            str(layer): {"corpus_share": p.corpus_share, "general_share": p.general_share}
            for layer, p in placements.items()
        },
    }


def _trainable(leaf: jax.Array) -> jax.Array:
    return leaf.astype(jnp.float32) if leaf.dtype == jnp.bfloat16 else leaf


def _moe(weights: Weights, layer: int) -> Moe:
    ffn = weights.layers[layer].ffn
    assert isinstance(ffn, Moe)
    return ffn


def _check_growable(
    file: cmf.CmfFile, model: Model, skill_id: str, recipe: GrowthRecipe
) -> list[int]:
    moe = model.config.moe
    if not (file.header.get("genome") and moe and moe.resonance and moe.top_k == 1):
        raise InputError(
            f"{file.path} cannot grow: it must be a genome with top-1 resonance-routed experts"
        )
    if skill_id in file.skills:
        raise InputError(f"{file.path} already has a skill {skill_id!r}; choose another id")
    possible = [
        index for index, layer in enumerate(model.weights.layers) if isinstance(layer.ffn, Moe)
    ]
    layers = sorted(set(recipe.layers or possible[-1:]))
    if not layers or not set(layers) <= set(possible):
        raise InputError(f"only the layers {possible} have experts")
    return layers


@partial(jax.jit, static_argnums=(0, 1, 2))
def _train(
    config: ModelConfig,
    steps: int,
    learning_rate: float,
    weights: Weights,
    descriptors: dict[int, Resonance],
    start: dict[int, Ffn],
    rows: Frozen,
) -> tuple[dict[int, Ffn], jax.Array]:
    join = partial(jax.tree.map, lambda old, new: jnp.concatenate([old, new]))
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adam(optax.cosine_decay_schedule(learning_rate, steps)),
    )

    def loss(experts: dict[int, Ffn], batch: Frozen) -> jax.Array:
        old = {layer: _moe(weights, layer) for layer in experts}
        grown = {
            layer: replace(
                moe,
                router=join(moe.router, descriptors[layer]),
                experts=join(moe.experts, experts[layer]),
            )
            for layer, moe in old.items()
        }
        hidden = top_layers(config, min(experts), weights.with_ffns(grown), batch.inputs)
        return labelled_mean(
            token_nll(readout(config, weights, batch.at_labels(hidden)), batch.labels), batch.labels
        )

    def step(
        carry: tuple[dict[int, Ffn], optax.OptState], index: jax.Array
    ) -> tuple[tuple, jax.Array]:
        experts, state = carry
        batch = rows.take(shuffled_rows(jax.random.key(0), index, len(rows), _ROWS_A_STEP))
        value, grads = jax.value_and_grad(loss)(experts, batch)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(experts, updates), state), value

    (trained, _), losses = jax.lax.scan(step, (start, optimizer.init(start)), jnp.arange(steps))
    return trained, losses


def _append(
    file: cmf.CmfFile,
    skill_id: str,
    recipe: GrowthRecipe,
    placements: dict[int, Placement],
    trained: dict[int, Ffn],
) -> None:
    def tensors(layer: int) -> Iterator[cmf.Tensor]:
        bank, described = f"model.layers.{layer}.mlp.experts", placements[layer].descriptors
        earlier = (
            s["experts"]["count"]
            for s in file.skills.values()
            if s.get("experts") and layer in s["layers"]
        )
        first = file.header["arch"]["moe"]["num_experts"] + sum(earlier)
        for n in range(recipe.experts):
            expert = jax.tree.map(itemgetter(n), trained[layer])
            values = {f"{p}_proj.weight": getattr(expert, p).matrix for p in ("gate", "up", "down")}
            values |= {
                "desc.mu": described.means[n],
                "desc.bias": described.biases[n, None],
                "desc.shell": described.shells[n, None],
            }
            if like := file.tensors.get(f"{bank}.0.desc.u"):
                values["desc.u"] = described.bases[n].reshape(like.shape)
            for leaf, array in values.items():
                yield cmf.Tensor(
                    f"skill.{skill_id}.{bank}.{first + n}.{leaf}", "f32", np.asarray(array)
                )

    rank = next(iter(placements.values())).descriptors.bases.shape[1]
    experts = {"count": recipe.experts, "shell_quantile": recipe.shell_quantile, "rank": rank}
    record = EXPERTS.new_record(
        file.header, skill_id, min(placements), layers=list(placements), experts=experts
    )
    cmf.append_skill(
        file.path, record, [tensor for layer in placements for tensor in tensors(layer)]
    )
