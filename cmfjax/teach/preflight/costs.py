"""The time and memory of a run, from counts of operations and the sizes of its arrays.

The constants cover what counting cannot see. Each report holds the estimate beside the measurement,
under `preflight`, `seconds` and `peak_memory`, which is how they are calibrated.
"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cmfjax import cmf
from cmfjax._io.files import Json
from cmfjax.cmf import decode
from cmfjax.cmf.directory import is_trunk
from cmfjax.cmf.encoder import matrix_shapes, tensor_shapes
from cmfjax.data.variants import MOST_EACH
from cmfjax.engine import Shapes
from cmfjax.engine.state import default_budget
from cmfjax.gates.checks.identity import LONG_PROMPTS, LONG_TOKENS
from cmfjax.gates.checks.quality import BACKBONE_TOKENS
from cmfjax.kernels.linear_entropy import usual_logits
from cmfjax.model import ModelConfig
from cmfjax.model.settings import BF16
from cmfjax.routing.fitting.widening import GENERAL_VARIANTS, SKILL_VARIANTS
from cmfjax.skills.activations import SPILL_BYTES
from cmfjax.skills.labels import ridge, tuning
from cmfjax.skills.tuning.training import CHECKPOINT_EVERY, Recipe
from cmfjax.teach.settings import RunSettings

# The most rows that training scores, and that the gates measure agreement on.
CALIBRATION_ROWS, AGREEMENT_PROMPTS = 128, 96
ROUTER_PROMPTS = {False: 1600, True: 4000}
"""The most of a skill's that fit its router, by whether that reads the encoder."""

# The share of the measured product rate that each kind of work reaches.
PREFILL_EFFICIENCY, DECODE_EFFICIENCY, TRAINING_EFFICIENCY = 0.6, 0.2, 0.7
# Adam and the guard's snapshot are bound by memory: operations that take as long, per parameter.
UPDATE_OPERATIONS = 400
# The router's search, per value of φ.
SEARCH_OPERATIONS = 3e6
# A text's marks and padding, in tokens.
ENCODER_PADDING = 8
# Loading and compiling, in each stage that runs the model.
STARTUP_SECONDS = 8

# Python, JAX and the compiled programs.
RUNTIME_BYTES = 0.9e9
# Parameters and two moments, a snapshot and a candidate of all three, gradients, and the best.
SKILL_COPIES = 11
# A checkpoint holds six of those and the best, and the old one goes only after the new is written.
CHECKPOINT_COPIES = 14
# Kept for the backward pass, per token and trained layer, in units of the named width.
HIDDEN_COPIES, FFN_COPIES, SCORE_COPIES = 10, 5, 3
LOGIT_COPIES = 4
# G1 and G2 each map both files.
FILE_MAPPINGS = 4
# The share of training's arrays that the allocator does not hand back before the gates.
UNRETURNED_SHARE = 0.5

_FLOAT = 4


@dataclass(frozen=True)
class Lengths:
    """One set's token counts. All but `rows` and `longest` are means."""

    rows: int
    prompt: float
    shared: int
    """The tokens that every prompt begins with, which a batch runs once."""
    last_message: float
    reply: float
    longest: int


@dataclass(frozen=True)
class Size:
    """A backbone's size."""

    parameters: int
    layer_parameters: float
    """Those that one token meets in one layer."""
    packed_bytes: int
    file_bytes: int

    @classmethod
    def of(cls, file: cmf.CmfFile, model: ModelConfig) -> "Size":
        trunk = [(e, math.prod(e.shape)) for e in file.tensors.values() if is_trunk(e.name)]
        chosen = model.moe.top_k / model.moe.experts if model.moe else 1
        met = (
            n * (chosen if ".experts." in e.name else 1)
            for e, n in trunk
            if ".layers." in e.name and "_embedding." not in e.name
        )
        packable = (*decode.INT8, *decode.INT4)
        return cls(
            parameters=sum(n for _, n in trunk),
            layer_parameters=sum(met) / model.layers,
            packed_bytes=sum(e.nbytes if e.dtype in packable else _FLOAT * n for e, n in trunk),
            file_bytes=len(file.parts[0].content),
        )


@dataclass(frozen=True)
class Demand:
    """What a method's own stages need."""

    recipe: Recipe | None = None
    """None for a method that takes no steps."""
    anchors: int = 0
    replies: int = 0
    """The backbone's, to general prompts."""
    adapter_bytes: int = 0
    generates: bool = True
    """False for a skill that answers from φ alone."""
    tunes: bool = False


@dataclass(frozen=True)
class Workload:
    run: RunSettings
    demand: Demand
    model: ModelConfig
    size: Size
    sets: Mapping[str, Lengths]
    identity_tokens: int
    router_variants: bool
    encoder: Json | None = None
    """Its settings, if the skill or its router reads one."""
    routes_by_encoder: bool = False

    @property
    def recipe(self) -> Recipe | None:
        return self.demand.recipe

    def seconds(self, rate: float) -> dict[str, float]:
        """By stage, on a machine that multiplies at `rate` operations a second."""
        work = {"fit": self._fitting(), "gate": self._gating()}
        if not self.demand.generates:
            work = {"head": self._fitting_head()} | work
        if self.recipe:
            replies = self._generating("general", self.run.reply_tokens, self.demand.replies)
            work = {"replies": replies, "train": self._training(self.recipe)} | work
        return {stage: STARTUP_SECONDS + operations / rate for stage, operations in work.items()}

    def memory(self, on_device: bool = False) -> dict[str, float]:
        """The bytes held at the peak, by what holds them. The system can evict `mapped_files`."""
        weights = self._weight_bytes(on_device)
        arrays = self._training_arrays(self.recipe) if self.recipe else {}
        training = {"weights": weights} | arrays
        if not self.demand.generates:
            training["kernel"] = 1.5 * _FLOAT * min(self._taught, ridge.MOST_ROWS) ** 2
        gating = {
            "weights": weights,  # G2 loads both files, and holds equal matrices once
            "skill": self._skill_bytes * (2 if self.run.replace else 1),
            "decoding": self._decoding_arrays(),
            "encoder": self._encoder_bytes,
        }
        if not on_device:
            training |= {"runtime": RUNTIME_BYTES, "mapped_files": self.size.file_bytes}
            gating |= {
                "runtime": RUNTIME_BYTES,
                "left_by_training": UNRETURNED_SHARE * sum(arrays.values()),
                "mapped_files": FILE_MAPPINGS * (self.size.file_bytes + self._skill_bytes / 2),
            }
        return max(training, gating, key=lambda parts: sum(parts.values()))

    def disk(self) -> dict[Path, float]:
        """The bytes that the run has yet to write, by folder."""
        needs: dict[Path, float] = defaultdict(float)
        beside, recipe = self.run.out.parent, self.recipe
        written = self.size.file_bytes + self._skill_bytes + self._encoder_bytes
        needs[beside] = written * (1 + bool(self.run.replace))
        if recipe and recipe.steps >= CHECKPOINT_EVERY:
            needs[beside] += CHECKPOINT_COPIES * self._skill_bytes
        if recipe and (frozen := self._training_arrays(recipe)["frozen_layers"]) > SPILL_BYTES:
            needs[Path(tempfile.gettempdir())] += frozen
        return needs

    def _weight_bytes(self, on_device: bool) -> float:
        layout, width = self.model.layout, 2 if self.model.precision == BF16 else _FLOAT
        whole = self.size.packed_bytes if self.run.packed else width * self.size.parameters
        # The devices of a CPU share one memory.
        return whole / layout.count if layout.shard_weights and on_device else whole

    @property
    def _ffn_width(self) -> tuple[int, int]:
        """The neurons that a skill owns in a layer, and those that one token meets."""
        if (moe := self.model.moe) is None:
            return self.model.ffn_width, self.model.ffn_width
        shared = moe.shared_width or 0
        return shared or moe.experts * moe.width, shared + moe.top_k * moe.width

    @property
    def _skill_bytes(self) -> float:
        if self.recipe is None:
            return self.demand.adapter_bytes
        if rank := self.recipe.rank:
            model = self.model
            attention = 4 * model.hidden + 2 * (model.heads + model.kv_heads) * model.head_dim
            sides = attention + 3 * (model.hidden + self._ffn_width[1])
            return _FLOAT * len(self.recipe.layers) * rank * sides
        return _FLOAT * len(self.recipe.layers) * 3 * self.model.hidden * self._ffn_width[0]

    @property
    def _head(self) -> float:
        return 2 * self.model.hidden * self.model.vocab

    @property
    def _retained_length(self) -> float:
        return self.sets["general"].prompt + self.run.reply_tokens

    def _layer(self, keys: float) -> float:
        """Operations of one token in one layer, attending to `keys` others."""
        return 2 * self.size.layer_parameters + 4 * keys * self.model.heads * self.model.head_dim

    def _prefill(self, rows: float, length: float, layers: float, shared: int = 0) -> float:
        return rows * (length - shared) * layers * self._layer(length) / PREFILL_EFFICIENCY

    def _generating(self, name: str, tokens: float, rows: int | None = None) -> float:
        lengths, layers = self.sets[name], self.model.layers
        rows = lengths.rows if rows is None else min(rows, lengths.rows)
        decoding = rows * tokens * (layers * self._layer(lengths.prompt) + self._head)
        prefill = self._prefill(rows, lengths.prompt, layers, lengths.shared)
        return prefill + decoding / DECODE_EFFICIENCY

    @property
    def _taught(self) -> int:
        return sum(self.sets[name].rows for name in ("train", "calibration") if name in self.sets)

    @property
    def _encoder_bytes(self) -> float:
        shapes = tensor_shapes(self.encoder).values() if self.encoder else ()
        return _FLOAT * sum(map(math.prod, shapes))

    def _variants(self, by_encoder: bool) -> int:
        return self.router_variants * min(SKILL_VARIANTS[by_encoder], MOST_EACH * self._taught)

    def _encoding(self, tokens: float) -> float:
        assert self.encoder is not None
        layer = sum(map(math.prod, matrix_shapes(self.encoder).values()))
        return tokens * 2 * layer * self.encoder["layers"] / PREFILL_EFFICIENCY

    def _fitting_head(self) -> float:
        rows = self._taught + self._variants(bool(self.encoder))
        solving = 2 * rows * min(rows, ridge.MOST_ROWS) ** 2
        if self.encoder is None:
            return solving + self._routing("train", rows)
        tokens = rows * (self.sets["train"].last_message + ENCODER_PADDING)
        if not self.demand.tunes:
            return solving + self._encoding(tokens)
        trained = 2.2 * tuning.steps_for(tokens) * tuning.STEP_TOKENS
        return 2 * solving + self._encoding(2 * tokens + trained)

    def _routing(self, name: str, rows: int | None = None) -> float:
        if (lengths := self.sets.get(name)) is None:
            return 0
        if self.routes_by_encoder:
            return self._encoding((rows or lengths.rows) * (lengths.last_message + ENCODER_PADDING))
        layers = (
            self.recipe.layers.start
            if self.recipe and not self.recipe.rank
            else 0.8 * self.model.layers
        )
        return self._prefill(rows or lengths.rows, lengths.last_message, layers)

    def _step(self, recipe: Recipe) -> tuple[float, float, float]:
        """The tokens of one step, the labels among them, and the length of its packed rows."""
        task = self.sets["train"]
        general = recipe.retention_batch_size if recipe.retention_weight else 0
        window = max(task.longest, 2 * self._retained_length)
        tokens = (recipe.batch_size * (task.prompt + task.reply), general * self._retained_length)
        labels = recipe.batch_size * task.reply + general * self.run.reply_tokens
        return sum(max(part, window) for part in tokens if part), labels, window

    def _frozen_tokens(self, recipe: Recipe) -> float:
        task, general = self.sets["train"], self.sets["general"]
        seen = min(task.rows, recipe.steps * recipe.batch_size)
        retained = min(general.rows, self.demand.replies)
        return seen * (task.prompt + task.reply) + retained * self._retained_length

    def _training(self, recipe: Recipe) -> float:
        tokens, labels, window = self._step(recipe)
        top = len(recipe.layers) * self._layer(window)
        check = self.demand.anchors * (
            self._retained_length * top + self.run.reply_tokens * self._head
        )
        # A backward pass costs twice its forward, or as much where the matrices stay frozen.
        step = (2.2 if recipe.rank else 3) * (
            tokens * top + labels * self._head
        ) + check / recipe.check_every
        update = UPDATE_OPERATIONS * self._skill_bytes / _FLOAT
        frozen = self._frozen_tokens(recipe) * recipe.layers.start * self._layer(window)
        scorings = math.ceil(recipe.steps / (recipe.score_every or recipe.steps))
        scored = (
            min(self.sets["calibration"].rows, CALIBRATION_ROWS)
            if "calibration" in self.sets
            else 0
        )
        task = self.sets["train"]
        whole = self.model.layers * self._layer(window)
        scoring = scorings * scored * ((task.prompt + task.reply) * whole + task.reply * self._head)
        forward = (frozen + scoring) / PREFILL_EFFICIENCY
        return recipe.steps * (step / TRAINING_EFFICIENCY + update) + forward

    def _fitting(self) -> float:
        rows = {
            name: self.sets[name].rows for name in ("general", "near_miss") if name in self.sets
        }
        rows["train"] = min(self._taught, ROUTER_PROMPTS[self.routes_by_encoder])
        rows["train"] += self._variants(self.routes_by_encoder)
        rows["general"] += GENERAL_VARIANTS * self.router_variants
        # The encoder's φ has two halves, and is searched once, and not at four depths.
        width = self.encoder["hidden"] / 2 if self.encoder and self.routes_by_encoder else None
        search = SEARCH_OPERATIONS * sum(rows.values()) * (width or self.model.hidden)
        if not self.demand.generates and bool(self.encoder) == self.routes_by_encoder:
            del rows["train"]  # the head has read them
        return search + sum(self._routing(name, count) for name, count in rows.items())

    def _gating(self) -> float:
        routing = sum(map(self._routing, ("general_gate", "gate", "near_miss_gate")))
        identity = 2 * self._generating("general_gate", self.identity_tokens + 1)
        identity += 2 * self._generating("general_gate", LONG_TOKENS, LONG_PROMPTS)
        if not self.demand.generates:
            gate = self.sets["gate"]
            asked = math.ceil(BACKBONE_TOKENS / max(gate.last_message, 1))
            return routing + identity + self._generating("gate", gate.reply, asked)
        answers = self._generating("gate", self.sets["gate"].reply)
        agreement = self._generating("general_gate", self.run.reply_tokens, AGREEMENT_PROMPTS)
        return routing + identity + (3 if self.run.replace else 2) * answers + agreement

    def _training_arrays(self, recipe: Recipe) -> dict[str, float]:
        model, (tokens, labels, window) = self.model, self._step(recipe)
        kept = HIDDEN_COPIES * model.hidden + FFN_COPIES * self._ffn_width[1]
        kept_with_scores = kept + SCORE_COPIES * model.heads * window
        return {
            "skill": SKILL_COPIES * self._skill_bytes,
            "frozen_layers": _FLOAT * self._frozen_tokens(recipe) * model.stream,
            "activations": _FLOAT * tokens * len(recipe.layers) * kept_with_scores,
            "logits": LOGIT_COPIES * _FLOAT * min(labels * model.vocab, usual_logits()),
        }

    def _decoding_arrays(self) -> float:
        model = self.model
        longest = min(
            max(self.sets[name].longest for name in ("gate", "general_gate")), model.max_positions
        )
        shapes = Shapes.of(model.max_positions, devices=model.layout.count)
        # G2 holds the logits of each prompt that is running.
        logits = shapes.rows * (max(self.identity_tokens, LONG_TOKENS) + 1) * model.vocab
        return default_budget(model, shapes, longest) + _FLOAT * logits
