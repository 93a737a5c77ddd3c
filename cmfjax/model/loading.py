"""From a file to arrays on the device."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax import cmf, devices
from cmfjax.cmf import dtypes
from cmfjax.cmf.directory import is_trunk
from cmfjax.cmf.envelope import Feature
from cmfjax.errors import FormatError, InputError, UnsupportedError
from cmfjax.files import StrPath
from cmfjax.model import layout
from cmfjax.model.config import ModelConfig
from cmfjax.model.frame import Frame
from cmfjax.model.linear import Dense, Linear
from cmfjax.model.lora import Lora, read_factors
from cmfjax.model.masking import apply_mask, choose_mask
from cmfjax.model.packed import read_packed
from cmfjax.model.resonance import Growth, Resonance
from cmfjax.model.weights import Attention, Ffn, Layer, Moe, Weights


@dataclass(frozen=True, eq=False)
class Model:
    """A runnable model: the backbone of a file, or the backbone under one skill."""

    config: ModelConfig
    weights: Weights
    frame: Frame


def load(
    file: StrPath | cmf.CmfFile,
    skill: str | None = None,
    *,
    task: str | None = None,
    packed: bool = False,
    growth: str | None = None,
) -> Model:
    """Load the backbone of a `.cmf` file, with the tensors of `skill` laid over it if given.

    Args:
        task: Which of the file's masks to apply, or `none`. By default, its fallback mask.
        packed: Keep 8-bit and 4-bit matrices packed in memory, and widen them as they are used.
        growth: Which grown experts run: `active`, `all` or `off`. By default, as `CMF_GROWTH` says.
    """
    opened = file if isinstance(file, cmf.CmfFile) else cmf.open(file)
    return Loader(opened, task, packed, Growth.from_environment(growth)).load(skill)


@jax.jit
def _widen(stored: jax.Array) -> jax.Array:
    return stored.astype(jnp.float32)


class Loader:
    """Loads a file's backbone and skills on demand. They share every array that is the same."""

    def __init__(
        self,
        file: cmf.CmfFile,
        task: str | None = None,
        packed: bool = False,
        growth: Growth | None = None,
    ) -> None:
        self.file, self.mask = file, choose_mask(file, task)
        self.growth = growth or Growth.from_environment()
        try:
            if file.parts[0].envelope.features & (Feature.SKILL_FILE | Feature.DECISION):
                raise UnsupportedError("it is not a runnable language model")
            self.config = replace(ModelConfig.from_arch(file.header["arch"]), packed=packed)
            shapes = {name: entry.shape for name, entry in file.tensors.items() if is_trunk(name)}
            layout.check_tensors(self.config, shapes)
            self.frame = Frame.from_file(file)
        except (FormatError, UnsupportedError) as error:
            raise type(error)(f"{file.path}: {error}") from None
        self._vectors: dict[str, jax.Array] = {}
        self._linears: dict[tuple[str, ...], Linear] = {}

    def load(self, skill: str | None = None) -> Model:
        if skill is not None and self.file.skill(skill).get("kind") == "lora":
            weights = _Reader(self, {}, read_factors(self.file, skill)).weights()
        else:
            weights = _Reader(self, self.replacements(skill)).weights()
        if self.mask is not None:
            weights = apply_mask(self.config, weights, self.mask)
        return Model(self.config, weights, self.frame)

    def replacements(self, skill: str | None) -> dict[str, str]:
        """For each trunk tensor that `skill` replaces, the name of the skill's own."""
        if skill is None:
            return {}
        kind = self.file.skill(skill).get("kind")
        if kind not in (None, "ffn_replace"):
            raise InputError(f"skill {skill!r} is of kind {kind}, which replaces no weights")
        tensors, prefix = self.file.tensors, f"skill.{skill}."
        replacements = {n.removeprefix(prefix): n for n in tensors if n.startswith(prefix)}
        for trunk, name in replacements.items():
            if trunk not in tensors or tensors[trunk].shape != tensors[name].shape:
                raise FormatError(f"{self.file.path}: {name} matches no tensor of the backbone")
        return replacements

    def vector(self, name: str) -> jax.Array:
        if name not in self._vectors:
            self._vectors[name] = devices.place(jnp.asarray(self.file.dequantize(name)))
        return self._vectors[name]

    def linear(self, name: str) -> Linear:
        if (name,) not in self._linears:
            self._linears[name,] = devices.place(self._read_linear(name))
        return self._linears[name,]

    def stacked(self, names: tuple[str, ...]) -> Linear:
        """Several matrices as one, with a new leading axis on every leaf."""
        key = ("stack", *names)
        if key not in self._linears:
            alike = len({self.file.tensors[name].dtype for name in names}) == 1
            matrices = [self._read_linear(name, may_pack=alike) for name in names]
            bank = jax.tree.map(lambda *leaves: jnp.stack(leaves), *matrices)
            self._linears[key] = devices.place(bank)
        return self._linears[key]

    def _read_linear(self, name: str, may_pack: bool = True) -> Linear:
        if self.config.packed and may_pack and (packed := read_packed(self.file, name)):
            return packed
        entry = self.file.tensors[name]
        if entry.dtype in dtypes.FLOATS:
            stored = self.file.raw(name).view(dtypes.FLOATS[entry.dtype]).reshape(entry.shape)
        else:
            stored = self.file.dequantize(name)
        # Waiting keeps the widened copies of a whole model from queueing up in memory.
        return Dense(_widen(np.asarray(stored)).block_until_ready(), transposed=False)


@dataclass(frozen=True)
class _Reader:
    """Assembles the weight tree, reading a skill's tensor wherever it replaces the trunk's."""

    loader: Loader
    replacements: dict[str, str]
    factors: dict[str, tuple[Linear, Linear, jax.Array]] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        return name in self.loader.file.tensors

    def vector(self, name: str) -> jax.Array:
        return self.loader.vector(self.replacements.get(name, name))

    def vector_if_present(self, name: str) -> jax.Array | None:
        return self.vector(name) if self.has(name) else None

    def linear(self, name: str) -> Linear:
        stored = self.loader.linear(self.replacements.get(name, name))
        return Lora(stored, *self.factors[name]) if name in self.factors else stored

    def weights(self) -> Weights:
        return Weights(
            embedding=self.linear(layout.EMBEDDING),
            layers=tuple(map(self.layer, range(self.loader.config.layers))),
            final_norm=self.vector(layout.FINAL_NORM),
            head=self.linear(layout.HEAD) if self.has(layout.HEAD) else None,
        )

    def layer(self, index: int) -> Layer:
        prefix = f"model.layers.{index}"
        after_attention = self.vector(f"{prefix}.post_attention_layernorm.weight")
        before_ffn = self.vector_if_present(f"{prefix}.pre_feedforward_layernorm.weight")
        mlp = f"{prefix}.mlp"
        return Layer(
            attention_norm=self.vector(f"{prefix}.input_layernorm.weight"),
            attention=self.attention(f"{prefix}.self_attn"),
            attention_out_norm=None if before_ffn is None else after_attention,
            ffn_norm=after_attention if before_ffn is None else before_ffn,
            ffn=self.moe(mlp, index)
            if layout.has_experts(self.loader.file.tensors, mlp)
            else self.ffn(mlp),
            ffn_out_norm=self.vector_if_present(f"{prefix}.post_feedforward_layernorm.weight"),
        )

    def attention(self, prefix: str) -> Attention:
        q, k, v, out = (self.linear(f"{prefix}.{part}_proj.weight") for part in "qkvo")
        bias = None
        if self.has(f"{prefix}.q_proj.bias"):
            bias = jnp.concatenate([self.vector(f"{prefix}.{part}_proj.bias") for part in "qkv"])
        q_norm, k_norm = (self.vector_if_present(f"{prefix}.{part}_norm.weight") for part in "qk")
        return Attention(q, k, v, out, bias, q_norm, k_norm)

    def ffn(self, prefix: str) -> Ffn:
        return Ffn(*(self.linear(f"{prefix}.{p}_proj.weight") for p in ("gate", "up", "down")))

    def moe(self, prefix: str, layer: int) -> Moe:
        settings = self.loader.config.moe
        assert settings is not None
        experts = [f"{prefix}.experts.{index}" for index in range(settings.experts)]
        experts += [name for _, name in self.loader.growth.mounted(self.loader.file.header, layer)]

        def bank(part: str) -> Linear:
            names = (f"{expert}.{part}_proj.weight" for expert in experts)
            return self.loader.stacked(tuple(self.replacements.get(n, n) for n in names))

        gate = f"{prefix}.shared_expert_gate.weight"
        return Moe(
            router=self.resonance(experts)
            if settings.resonance
            else self.linear(f"{prefix}.gate.weight"),
            experts=Ffn(bank("gate"), bank("up"), bank("down")),
            shared=self.ffn(f"{prefix}.shared_expert") if settings.shared_width else None,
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
            shells=stacked("shell", np.full(1, np.inf), self.loader.growth.shell)[:, 0],
        )
