"""A skill that you train in a loop of your own."""

from collections.abc import Sequence
from dataclasses import field, replace
from pathlib import Path
from typing import Literal

import jax
import numpy as np

import cmfjax
from cmfjax._io.files import StrPath
from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax._numeric.shapes import expect_shape, same_structure
from cmfjax.data import Row
from cmfjax.errors import InputError
from cmfjax.model import Model
from cmfjax.model.loading import Loader
from cmfjax.model.nn.forward import check_prompts
from cmfjax.model.settings import Settings
from cmfjax.routing.fitting.fit import last_fifth
from cmfjax.skills.tuning.forms import FfnForm, Form, LoraForm, Params

_IGNORED = -100


@pytree
class Draft:
    """A frozen backbone, and the form of the skill to be trained over it.

    A pytree: pass it to a jitted step as an argument, so that the weights are not compiled in.
    """

    backbone: Model
    """In the chat frame that the skill learns."""
    _path: Path = field(metadata=STATIC)
    _form: Form = field(metadata=STATIC)
    _layers: range = field(metadata=STATIC)
    _contract: str = field(metadata=STATIC)

    @classmethod
    def of(
        cls,
        path: StrPath,
        examples: Sequence[Row],
        method: Literal["lora", "ffn"] = "lora",
        *,
        layers: int | None = None,
        rank: int = 16,
    ) -> "Draft":
        """For the `.cmf` file at `path`. `examples` decide the skill's chat frame.

        `layers` counts from the top. By default LoRA adapts all, and `ffn` replaces the last fifth.
        """
        if method not in ("lora", "ffn") or rank < 1:
            raise InputError(
                f"choose lora or ffn and a rank of 1 or more, not {method!r} and {rank}"
            )
        loader = Loader(path, Settings.for_gates())
        if not loader.file.header.get("genome"):
            raise InputError(f"{path} is not a sealed genome; make one with `cmfjax convert`")
        depth = loader.config.layers
        # The router reads its input below an FFN skill's layers.
        most, usual = (depth, depth) if method == "lora" else (depth - 1, len(last_fifth(depth)))
        if not 1 <= (count := usual if layers is None else layers) <= most:
            raise InputError(f"{method} can change 1 to {most} layers of this model, not {count}")
        backbone = replace(loader.load(), frame=loader.frames.for_learning(examples))
        contract = backbone.frame.contract_for(row.request for row in examples)
        chosen = LoraForm(rank) if method == "lora" else FfnForm()
        return cls(backbone, loader.file.path, chosen, range(depth - count, depth), contract)

    def encode(self, examples: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
        """`tokens` and `labels`, both `[N, T]` and padded on the right.

        A label is the token that should follow that position. It is -100 outside the responses.
        """
        frame = self.backbone.frame
        if not examples or any(row.response is None for row in examples):
            raise InputError("give at least one example, and a response in each")
        pairs = [
            (frame.encode_prompt(r.request), frame.encode_reply(r.response or "")) for r in examples
        ]
        check_prompts(self.backbone.config, [prompt + reply for prompt, reply in pairs])
        tokens = np.zeros((len(pairs), max(len(p) + len(r) for p, r in pairs) - 1), np.int32)
        labels = np.full_like(tokens, _IGNORED)
        for row, (prompt, reply) in enumerate(pairs):
            end = len(prompt) + len(reply) - 1
            tokens[row, :end], labels[row, len(prompt) - 1 : end] = prompt + reply[:-1], reply
        return tokens, labels

    def init(self, seed: int = 0) -> Params:
        """The parameters to train. With these, the skill is the backbone."""
        return self._form.initial(self.backbone.config, self.backbone.weights, self._layers, seed)

    def apply(self, params: Params) -> Model:
        """The backbone under `params`. It is pure, and copies no weights."""
        return replace(self.backbone, weights=self._form.overlay(self.backbone.weights, params))

    def append(self, skill_id: str, params: Params) -> None:
        """Add the trained skill to the end of the file, in quarantine."""
        wanted = jax.eval_shape(Draft.init, self)
        if not same_structure(params, wanted):
            raise InputError("these parameters do not have the structure that init gives")
        pairs = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(wanted), strict=True)
        for (path, leaf), model in pairs:
            name = f"params{jax.tree_util.keystr(path)}"
            expect_shape(name, leaf, model.shape, meaning="the shape that init gives")
            if not np.isfinite(leaf).all():
                raise InputError(f"{name} holds NaN or infinity, so nothing was appended")
        habits = self.backbone.frame.habits
        origin = {"tool": f"cmfjax {cmfjax.__version__}", "frame": habits and habits.to_json()}
        self._form.append(self._path, skill_id, params, self._contract, origin)
