"""What an `ffn_replace` skill owns in a layer, and how it is stored in a file."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax import cmf
from cmfjax._io.files import StrPath
from cmfjax.cmf.hashing import hex64
from cmfjax.cmf.kinds import FFN
from cmfjax.model import ModelConfig
from cmfjax.model.linear.dense import Dense, Linear
from cmfjax.model.nn.weights import Ffn, Moe, Weights

SkillParams = dict[int, Ffn]
"""By layer: its FFN or, in an MoE layer, the shared expert if it has one and else all experts."""


def initial_params(config: ModelConfig, weights: Weights, layers: range) -> SkillParams:
    """The backbone's own matrices, in float32 however they are stored."""

    def unpack(ffn: Ffn, width: int) -> Ffn:
        def dense(linear: Linear, rows: int) -> Dense:
            return Dense(linear.rows(jnp.arange(rows)).T)

        return Ffn(dense(ffn.gate, width), dense(ffn.up, width), dense(ffn.down, config.hidden))

    def of_layer(index: int, ffn: Ffn | Moe) -> Ffn:
        if isinstance(ffn, Ffn):
            return unpack(ffn, config.kinds[index].ffn_width)
        assert config.moe is not None
        width, shared_width = config.moe.width, config.moe.shared_width
        if ffn.shared is not None and shared_width:
            return unpack(ffn.shared, shared_width)
        return jax.vmap(lambda expert: unpack(expert, width))(ffn.experts)

    return {index: of_layer(index, weights.layers[index].ffn) for index in layers}


def as_loaded(params: SkillParams) -> SkillParams:
    """In the orientation of a loaded skill, since a product's rounding can depend on that."""
    return jax.tree.map(
        lambda dense: Dense(dense.matrix, transposed=False),
        params,
        is_leaf=lambda node: isinstance(node, Dense),
    )


def overlay(weights: Weights, params: SkillParams) -> Weights:
    def merged(old: Ffn | Moe, new: Ffn) -> Ffn | Moe:
        if isinstance(old, Ffn):
            return new
        return replace(old, experts=new) if old.shared is None else replace(old, shared=new)

    return weights.with_ffns({i: merged(weights.layers[i].ffn, new) for i, new in params.items()})


def _matrices(file: cmf.CmfFile, params: SkillParams) -> Iterator[tuple[str, np.ndarray]]:
    for layer, ffn in sorted(params.items()):
        mlp = f"model.layers.{layer}.mlp"
        if f"{mlp}.shared_expert.up_proj.weight" in file.tensors:
            mlp += ".shared_expert"
        for part in ("gate", "up", "down"):
            matrix = np.asarray(getattr(ffn, part).matrix)
            if matrix.ndim == 2:
                yield f"{mlp}.{part}_proj.weight", matrix
            else:
                yield from (
                    (f"{mlp}.experts.{e}.{part}_proj.weight", m) for e, m in enumerate(matrix)
                )


def append_ffn_skill(
    path: StrPath, skill_id: str, params: SkillParams, contract: str, origin: Mapping[str, object]
) -> None:
    """Append `params` to a genome as a skill in quarantine, in the float32 that was judged."""
    file = cmf.open(path)
    matrices = dict(_matrices(file, params))
    record = FFN.new_record(
        file.header,
        skill_id,
        min(params),
        layers=sorted(params),
        overrides=[{"name": n, "base_hash": hex64(file.tensors[n].hash)} for n in matrices],
        prompt_contract=contract,
        origin=dict(origin),
    )
    tensors = [cmf.Tensor(f"skill.{skill_id}.{name}", "f32", m) for name, m in matrices.items()]
    cmf.append_skill(path, record, tensors)
