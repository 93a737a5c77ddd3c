"""Run as a script, this file continues a checkpoint in a process of its own."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from cmfjax.training import Anchors, Guard, restore_checkpoint, save_checkpoint
from cmfjax.training.selection import shuffled_rows

DATA = np.random.default_rng(0).normal(size=(7, 4, 4)).astype(np.float32)
GUARD = Guard(
    optax.adam(0.01), Anchors(Partial(jnp.tanh), Partial(jnp.tanh), jnp.arange(4)), check_every=2
)


def start():
    return GUARD.init(jnp.eye(4)), jax.random.key(0)


@jax.jit
def step(state, key):
    key, noise = jax.random.split(key)
    batch = jnp.asarray(DATA)[shuffled_rows(jax.random.key(1), state.step, 7, 2)]
    return GUARD.update(state, batch.mean(0) + jax.random.normal(noise, (4, 4)), jnp.float32(0))[
        0
    ], key


def three_steps(carry):
    return step(*step(*step(*carry)))


def test_six_steps_equal_three_a_restart_and_three_more(tmp_path):
    halfway = three_steps(start())
    save_checkpoint(tmp_path / "3", halfway)
    subprocess.run([sys.executable, __file__, tmp_path / "3", tmp_path / "6"], check=True)
    (resumed, resumed_key), (straight, key) = (
        restore_checkpoint(tmp_path / "6", start()),
        three_steps(halfway),
    )
    assert straight.step == 6
    assert jax.random.normal(resumed_key) == jax.random.normal(key)
    for a, b in zip(jax.tree.leaves(resumed), jax.tree.leaves(straight), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


if __name__ == "__main__":
    save_checkpoint(sys.argv[2], three_steps(restore_checkpoint(sys.argv[1], start())))
