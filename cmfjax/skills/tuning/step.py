"""One jitted step of training a skill: select, differentiate, update, judge."""

from dataclasses import field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from cmfjax import devices
from cmfjax._numeric.integers import ceil_div
from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax.kernels.linear_entropy import linear_kl_divergence
from cmfjax.model import ModelConfig
from cmfjax.model.nn.forward import readout
from cmfjax.model.nn.likelihood import head_of, label_log_probs
from cmfjax.model.nn.weights import Weights
from cmfjax.skills.activations import Frozen, Inputs, top_layers
from cmfjax.skills.tuning.forms import Form, Params
from cmfjax.training import Anchors, Guard, GuardState, StepReport
from cmfjax.training.losses import labelled_mean


@pytree
class Lesson:
    """Everything that stays the same from step to step."""

    config: ModelConfig = field(metadata=STATIC)
    form: Form = field(metadata=STATIC)
    task_rows: int = field(metadata=STATIC)
    general_rows: int = field(metadata=STATIC)
    retention_weight: float = field(metadata=STATIC)
    weights: Weights
    task: Frozen
    general: Frozen
    general_targets: jax.Array
    """The backbone's last hidden state at the labels of `general`."""
    steps: jax.Array
    key: jax.Array


@pytree
class StepLog:
    task_loss: jax.Array
    retention_loss: jax.Array
    """NaN if its weight is 0, since it is then not computed."""
    guard: StepReport


def _anchor_features(
    config: ModelConfig,
    form: Form,
    weights: Weights,
    rows: Inputs,
    slots: jax.Array,
    params: Params,
) -> jax.Array:
    first = form.first_layer(params)
    return top_layers(config, first, form.overlay(weights, params), rows, slots)


def make_anchors(config: ModelConfig, form: Form, weights: Weights, rows: Frozen) -> Anchors:
    labels = np.asarray(rows.labels).reshape(-1)
    labelled = np.flatnonzero(labels >= 0).astype(np.int32)
    places = rows.at_labels(jnp.stack([rows.inputs.examples, rows.inputs.positions], -1))
    return Anchors(
        features=Partial(
            partial(_anchor_features, config, form),
            weights,
            rows.inputs,
            rows.flat_slots[labelled],
        ),
        readout=Partial(partial(readout, config), weights),
        labels=jnp.asarray(labels[labelled]),
        places=places.reshape(-1, 2)[labelled],
    )


def rows_at(key: jax.Array, step: jax.Array, rows: int, batch: int) -> jax.Array:
    """As `shuffled_rows`, in the order that kept work folders replay. It shuffles every row."""
    epoch, offset = jnp.divmod(step * batch + jnp.arange(batch, dtype=jnp.int32), rows)
    spanned = epoch[0] + jnp.arange(ceil_div(batch, rows) + 1, dtype=jnp.int32)
    orders = jax.vmap(lambda e: jax.random.permutation(jax.random.fold_in(key, e), rows))(spanned)
    return orders[epoch - epoch[0], offset]


def lesson_losses(
    params: Params, lesson: Lesson, step: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    config, weights = lesson.config, lesson.weights
    keys = jax.random.split(lesson.key)
    drawn = rows_at(keys[0], step, len(lesson.task), lesson.task_rows)
    chosen = rows_at(keys[1], step, len(lesson.general), lesson.general_rows)
    task, general = lesson.task.take(drawn), lesson.general.take(chosen)

    # One forward for each set, so that XLA can run the two side by side.
    def states(rows: Frozen) -> jax.Array:
        taught = lesson.form.overlay(weights, params)
        first = lesson.form.first_layer(params)
        hidden = top_layers(config, first, taught, rows.inputs, rows.flat_slots)
        return hidden.reshape(*rows.labels.shape, -1)

    likely = label_log_probs(config, weights, states(task), task.labels)
    task_loss = labelled_mean(-likely, task.labels)
    if not lesson.retention_weight:
        return task_loss, (task_loss, jnp.float32("nan"))
    head = head_of(config, weights)
    divergence = linear_kl_divergence(head, lesson.general_targets[chosen], states(general))
    retention_loss = labelled_mean(divergence, general.labels)
    return task_loss + lesson.retention_weight * retention_loss, (task_loss, retention_loss)


def placed(layout: devices.Layout, state: GuardState) -> GuardState:
    """On a mesh, parameters and moments lie as weights do, and every host can read the rest."""
    current, accepted = layout.place((state.current, state.accepted))
    rest = layout.whole(replace(state, current=None, accepted=None))  # type: ignore[arg-type]
    return replace(rest, current=current, accepted=accepted)


@partial(jax.jit, donate_argnames="state")
def train_step(lesson: Lesson, guard: Guard, state: GuardState) -> tuple[GuardState, StepLog]:
    differentiate, layout = jax.value_and_grad(lesson_losses, has_aux=True), lesson.config.layout
    with lesson.config.applied():
        (loss, (task, retention)), grads = differentiate(state.params, lesson, state.step)
        state, report = guard.update(state, grads, loss, check=state.step + 1 == lesson.steps)
    return placed(layout, state), layout.whole(StepLog(task, retention, report))
