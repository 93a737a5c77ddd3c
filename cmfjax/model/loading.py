"""From a file to arrays on the device."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax import cmf, devices
from cmfjax._io.files import StrPath
from cmfjax._numeric.pytrees import STATIC
from cmfjax.cmf import dtypes
from cmfjax.cmf.directory import is_trunk
from cmfjax.cmf.envelope import Feature
from cmfjax.cmf.kinds import kind_of
from cmfjax.cmf.kinds.kind import Overlay
from cmfjax.errors import InputError, UnsupportedError, naming
from cmfjax.model.chat.frame import Frame
from cmfjax.model.chat.frames import Frames
from cmfjax.model.linear.dense import Dense, Linear
from cmfjax.model.linear.low_rank import LowRank
from cmfjax.model.linear.packed import read_packed
from cmfjax.model.nn import layout
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.kinds import CONVOLUTION, LayerKind
from cmfjax.model.nn.masking import apply_mask, choose_mask
from cmfjax.model.nn.names import MATRICES, SCALE, VECTORS
from cmfjax.model.nn.resonance import Resonance
from cmfjax.model.nn.weights import (
    Attention,
    Convolution,
    Delta,
    Ffn,
    Layer,
    Mixer,
    Moe,
    TokenBranch,
    Weights,
)
from cmfjax.model.settings import BF16, Settings
from cmfjax.model.sharing import keep_once


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Model:
    """A runnable model: the backbone of a file, or the backbone under one skill.

    A pytree, whose leaves are the weights.
    """

    config: ModelConfig = field(metadata=STATIC)
    weights: Weights
    frame: Frame = field(metadata=STATIC)

    def on_one_device(self) -> "Model":
        """With a copy of the weights there, which taps need."""
        if self.config.layout.count == 1:
            return self
        weights = jax.tree.map(jnp.asarray, self.config.layout.fetch(self.weights))
        return Model(replace(self.config, layout=devices.ONE_DEVICE), weights, self.frame)


def load(
    file: StrPath | cmf.CmfFile,
    skill: str | None = None,
    *,
    task: str | None = None,
    packed: bool = False,
    growth: str | None = None,
    frame: str | None = None,
) -> Model:
    """Load the backbone of a `.cmf` file, with the tensors of `skill` laid over it if given.

    Args:
        task: Which of the file's masks to apply, or `none`. By default, its fallback mask.
        packed: Keep 8-bit and 4-bit matrices packed in memory, and widen them as they are used.
        growth: Which grown experts run: `active`, which is the default, `all` or `off`.
        frame: The backbone's: `template`, `cmf-im-v1`, `raw` or `classic`. By default, the model's
            own chat template. A skill always has the frame that it learned.
    """
    return Loader(file, Settings.resolve(packed, growth), task, frame).load(skill)


@partial(jax.jit, static_argnums=1)
def _cast(stored: jax.Array, precision: str) -> jax.Array:
    return stored.astype(jnp.bfloat16 if precision == BF16 else jnp.float32)


class Loader:
    """Loads a file's backbone and skills on demand. They share every array that is the same."""

    def __init__(
        self,
        file: StrPath | cmf.CmfFile,
        settings: Settings,
        task: str | None = None,
        frame: str | None = None,
        *,
        dated: bool = True,
    ) -> None:
        file = file if isinstance(file, cmf.CmfFile) else cmf.open(file)
        self.file, self.settings, self.mask = file, settings, choose_mask(file, task)
        with naming(file.path):
            if file.parts[0].envelope.features & (Feature.SKILL_FILE | Feature.DECISION):
                raise UnsupportedError("it is not a runnable language model")
            self.config = ModelConfig.from_arch(file.header["arch"]).under(settings)
            shapes = {name: entry.shape for name, entry in file.tensors.items() if is_trunk(name)}
            layout.check_tensors(self.config, shapes)
            self.frames = replace(Frames.from_file(file), dated=dated)
            # Experts grow on the backbone's own lane, and have always learned in this frame.
            grows = self.config.moe and self.config.moe.resonance
            self.frame = self.frames.named(frame or ("classic" if grows else None))
        self._frames: dict[str, Frame | None] = {}
        self._vectors: dict[str, jax.Array] = {}
        self._linears: dict[tuple[str, ...], Linear] = {}
        self._pool: dict[Hashable, Linear] = {}

    def share_matrices(self, other: "Loader") -> None:
        """From now on each still reads its own file, but keeps no matrix that the other has."""
        other._pool |= self._pool | other._pool
        self._pool = other._pool

    def load(self, skill: str | None = None) -> Model:
        weights = _Reader(self, self.overlay(skill)).weights()
        if self.mask is not None:
            weights = apply_mask(self.config, weights, self.mask)
        return Model(self.config, weights, self.frame_of(skill))

    def learned_frame(self, skill: str) -> Frame | None:
        """None if the skill's contract names no frame of this model."""
        if skill not in self._frames:
            with naming(self.file.path):
                self._frames[skill] = self.frames.of_skill(self.file.skill(skill))
        return self._frames[skill]

    def frame_of(self, skill: str | None) -> Frame:
        return self.frame if skill is None else self.learned_frame(skill) or self.frames.classic

    def overlay(self, skill: str | None) -> Overlay:
        if skill is None:
            return Overlay()
        record = self.file.skill(skill)
        if (read := kind_of(record).overlay) is None:
            raise InputError(
                f"skill {skill!r} is of kind {record['kind']}, which replaces no weights"
            )
        with naming(self.file.path):
            return read(record, self.file.tensors)

    def vector(self, name: str) -> jax.Array:
        if name not in self._vectors:
            self._vectors[name] = self.config.layout.place(jnp.asarray(self.file.dequantize(name)))
        return self._vectors[name]

    def linear(self, name: str) -> Linear:
        if (name,) not in self._linears:
            self._keep((name,), self._read_linear(name))
        return self._linears[name,]

    def stacked(self, names: tuple[str, ...]) -> Linear:
        """Several matrices as one, with a new leading axis on every leaf."""
        key = ("stack", *names)
        if key not in self._linears:
            alike = len({self.file.tensors[name].dtype for name in names}) == 1
            matrices = [self._read_linear(name, may_pack=alike) for name in names]
            bank = jax.tree.map(lambda *leaves: jnp.stack(leaves), *matrices)
            self._keep(key, bank)
        return self._linears[key]

    def _keep(self, key: tuple[str, ...], matrix: Linear) -> None:
        self._linears[key] = keep_once(self._pool, key, self.config.layout.place(matrix))

    def _read_linear(self, name: str, may_pack: bool = True) -> Linear:
        if self.config.packed and may_pack and (packed := read_packed(self.file, name)):
            return packed
        entry = self.file.tensors[name]
        if entry.dtype in dtypes.FLOATS:
            stored = self.file.raw(name).view(dtypes.FLOATS[entry.dtype]).reshape(entry.shape)
        else:
            stored = self.file.dequantize(name)
        # Waiting keeps the widened copies of a whole model from queueing up in memory.
        return Dense(
            _cast(np.asarray(stored), self.config.precision).block_until_ready(), transposed=False
        )


@dataclass(frozen=True)
class _Reader:
    """Assembles the weight tree, reading a skill's tensor wherever it replaces the trunk's."""

    loader: Loader
    overlay: Overlay

    def has(self, name: str) -> bool:
        return name in self.loader.file.tensors

    def vector(self, name: str) -> jax.Array:
        return self.loader.vector(self.overlay.replaced.get(name, name))

    def vector_if_present(self, name: str) -> jax.Array | None:
        return self.vector(name) if self.has(name) else None

    def linear(self, name: str) -> Linear:
        stored = self.loader.linear(self.overlay.replaced.get(name, name))
        if name not in self.overlay.adapted:
            return stored
        *names, scale = self.overlay.adapted[name]
        a, b = (Dense(jnp.asarray(self.loader.file.dequantize(factor).T)) for factor in names)
        return LowRank(stored, a, b, jnp.float32(scale))

    def weights(self) -> Weights:
        return Weights(
            embedding=self.linear(layout.EMBEDDING),
            layers=tuple(map(self.layer, range(self.loader.config.layers))),
            final_norm=self.vector(layout.FINAL_NORM),
            head=self.linear(layout.HEAD) if self.has(layout.HEAD) else None,
        )

    def layer(self, index: int) -> Layer:
        prefix, config = f"model.layers.{index}", self.loader.config
        after_attention = self.vector(f"{prefix}.post_attention_layernorm.weight")
        before_ffn = self.vector_if_present(f"{prefix}.pre_feedforward_layernorm.weight")
        after_ffn = self.vector_if_present(f"{prefix}.post_feedforward_layernorm.weight")
        mlp = f"{prefix}.mlp"
        return Layer(
            attention_norm=self.vector_if_present(f"{prefix}.input_layernorm.weight"),
            attention=self.mixer(prefix, config.kinds[index]),
            attention_out_norm=None if after_ffn is None else after_attention,
            ffn_norm=after_attention if after_ffn is None else before_ffn,
            ffn=self.moe(mlp, index)
            if layout.has_experts(self.loader.file.tensors, mlp)
            else self.part(Ffn, mlp),
            ffn_out_norm=after_ffn,
            token=self.part(TokenBranch, prefix) if config.token_width else None,
            scale=self.vector_if_present(f"{prefix}.{SCALE}"),
        )

    def mixer(self, prefix: str, kind: LayerKind) -> Mixer:
        if not kind.attends:
            return self.part(Convolution if kind.mixer == CONVOLUTION else Delta, prefix)
        biases = [f"{prefix}.self_attn.{part}_proj.bias" for part in "qkv"]
        bias = jnp.concatenate([*map(self.vector, biases)]) if self.has(biases[0]) else None
        return self.part(Attention, prefix, qkv_bias=bias)

    def part(self, kind: type, prefix: str, **others: object) -> Any:
        """A weight that the file lacks is None."""
        matrices = {field: f"{prefix}.{name}.weight" for field, name in MATRICES[kind].items()}
        return kind(
            **{field: self.linear(n) if self.has(n) else None for field, n in matrices.items()},
            **{f: self.vector_if_present(f"{prefix}.{n}") for f, n in VECTORS[kind].items()},
            **others,
        )

    def moe(self, prefix: str, layer: int) -> Moe:
        settings = self.loader.config.moe
        assert settings is not None
        experts = [f"{prefix}.experts.{index}" for index in range(settings.experts)]
        experts += [
            name for _, name in self.loader.settings.growth.mounted(self.loader.file.header, layer)
        ]

        def bank(part: str) -> Linear:
            names = (f"{expert}.{part}_proj.weight" for expert in experts)
            return self.loader.stacked(tuple(self.overlay.replaced.get(n, n) for n in names))

        gate = f"{prefix}.shared_expert_gate.weight"
        return Moe(
            router=self.resonance(experts)
            if settings.resonance
            else self.linear(f"{prefix}.gate.weight"),
            experts=Ffn(bank("gate"), bank("up"), bank("down")),
            shared=self.part(Ffn, f"{prefix}.shared_expert") if settings.shared_width else None,
            shared_gate=self.linear(gate) if self.has(gate) else None,
        )

    def resonance(self, experts: list[str]) -> Resonance:
        def stacked(leaf: str, absent: np.ndarray, wanted: bool = True) -> jax.Array:
            found = [
                self.vector_if_present(f"{e}.desc.{leaf}") if wanted else None for e in experts
            ]
            return jnp.stack([absent if values is None else values for values in found])

        hidden = self.loader.config.hidden
        return Resonance(
            means=stacked("mu", np.zeros(hidden)),
            bases=stacked("u", np.zeros((0, hidden))),
            biases=stacked("bias", np.zeros(1))[:, 0],
            shells=stacked("shell", np.full(1, np.inf), self.loader.settings.growth.shell)[:, 0],
        )
