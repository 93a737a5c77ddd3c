"""The forms that a skill's trained weights take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import optax

from cmfjax._io.files import StrPath
from cmfjax.model import ModelConfig
from cmfjax.model.nn.weights import Weights
from cmfjax.skills.ffn import record as ffn
from cmfjax.skills.lora import factors
from cmfjax.skills.lora.record import Module, append_lora_skill
from cmfjax.skills.tuning import optimizers

Params = dict[Any, Any]


class Form(Protocol):
    def initial(self, config: ModelConfig, weights: Weights, layers: range, seed: int) -> Params:
        """Parameters under which the skill is the backbone."""

    def overlay(self, weights: Weights, params: Params) -> Weights: ...

    def direction(self) -> optax.GradientTransformation: ...

    def first_layer(self, params: Params) -> int: ...

    def as_loaded(self, params: Params) -> Params:
        """Laid out as they are after loading, so that they give the stored skill's bits."""

    def append(
        self,
        path: StrPath,
        skill_id: str,
        params: Params,
        contract: str,
        origin: Mapping[str, object],
    ) -> None: ...


@dataclass(frozen=True)
class FfnForm:
    overlay = staticmethod(ffn.overlay)
    direction = staticmethod(optimizers.adam)
    as_loaded = staticmethod(ffn.as_loaded)
    append = staticmethod(ffn.append_ffn_skill)

    def first_layer(self, params: Params) -> int:
        return min(params)

    def initial(self, config: ModelConfig, weights: Weights, layers: range, seed: int) -> Params:
        return ffn.initial_params(config, weights, layers)


@dataclass(frozen=True)
class LoraForm:
    rank: int
    overlay = staticmethod(factors.with_factors)
    direction = staticmethod(optimizers.muon)

    def initial(self, config: ModelConfig, weights: Weights, layers: range, seed: int) -> Params:
        return factors.initial_factors(weights, layers, self.rank, seed)

    def first_layer(self, params: Params) -> int:
        return min(own.layers[0] for own in params.values())

    def as_loaded(self, params: Params) -> Params:
        return params

    def append(
        self,
        path: StrPath,
        skill_id: str,
        params: Params,
        contract: str,
        origin: Mapping[str, object],
    ) -> None:
        modules = {
            f"model.layers.{layer}.{name}": Module(np.asarray(a).T, np.asarray(b).T, factors.SCALE)
            for layer, matrices in factors.by_layer(params).items()
            for name, (a, b) in matrices.items()
        }
        append_lora_skill(path, skill_id, modules, contract, origin)
