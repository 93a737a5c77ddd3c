"""A guarded `scan` on each of two devices, under `shard_map`. It needs a process of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cmfjax.training import guarded, held_out_loss


def loss(w, target):
    return jnp.square(w - target).mean()


def trainer(tx):
    def train(w, target):
        def step(carry, _):
            updates, state = tx.update(jax.grad(loss)(carry[0], target), *carry[::-1])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (w, tx.init(w)), length=4)[0][0]

    return train


def main():
    jax.config.update("jax_num_cpu_devices", 2)
    mesh, by_run = jax.make_mesh((2,), ("runs",), (jax.sharding.AxisType.Auto,)), jax.P("runs")
    start, targets, adam = jnp.zeros((2, 3)), jnp.array([[1.0] * 3, [-2.0] * 3]), optax.adam(0.2)

    def apart(tx):
        return jax.shard_map(trainer(tx), mesh=mesh, in_specs=by_run, out_specs=by_run)

    def together(tx):
        return jax.shard_map(trainer(tx), mesh=mesh, in_specs=(jax.P(), by_run), out_specs=jax.P())

    for mapped, w in ((apart, start), (together, start[:1])):
        bare, ours = (jax.jit(mapped(tx))(w, targets) for tx in (adam, guarded(adam)))
        np.testing.assert_allclose(ours, bare, rtol=1e-5)
    near = {"near": held_out_loss(loss, jnp.ones(3), rise=0.01)}
    for check_every in (1, 2):
        tx = guarded(adam, measurements=near, check_every=check_every)
        learned, refused = np.asarray(jax.jit(apart(tx))(start, targets))
        assert (learned > 0.7).all() and abs(refused).max() < 1e-6


if __name__ == "__main__":
    main()
