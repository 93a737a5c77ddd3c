"""Public numeric functions check their shapes, and work in each of JAX's stricter modes."""

import inspect
import pkgutil
import re
from dataclasses import replace
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cmfjax import dueling, kernels, routing, training
from cmfjax.errors import InputError
from cmfjax.model import forward, load
from cmfjax.replay import loop
from tests.support import manuals

# Keys are checked by jax.random, and these bounds when the guard uses them.
CHECKED_ELSEWHERE = {"key", "rise", "limit"}
# Every shape is right for these.
ELEMENTWISE = {"cmfjax.dueling.decode_actions"}
# These only pass on the coordinates and the selection that `select` checks and makes.
CARRIERS = {f"cmfjax.training.strict.{n}" for n in ("advance", "StrictGuard.init", "refusal_of")}


def public_values():
    for module in map(pkgutil.resolve_name, manuals.reference_modules()):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", (value := getattr(module, name))
            for member in vars(value) if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    yield f"{module.__name__}.{name}.{member}", getattr(value, member, None)


def public_functions():
    for name, value in public_values():
        value = vars(value).get("__call__") if inspect.isclass(value) else value
        if inspect.isfunction(inspect.unwrap(getattr(value, "__func__", value))):
            yield name, value


def takes_arrays(function):
    parameters = inspect.signature(function).parameters.values()
    kinds = [str(p.annotation) for p in parameters if p.name not in CHECKED_ELSEWHERE]
    return any(re.search(r"jax\S*\.Array\b", kind) and "Callable" not in kind for kind in kinds)


def reaches_chex(function, depth=4):
    """Whether it, or a function of ours that it names, calls a chex assertion."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return False
    source, scope = inspect.getsource(function), function.__globals__
    if "chex.assert_" in source:
        return True
    owner = scope.get(function.__qualname__.partition(".")[0])
    called = [
        getattr(owner if outer in ("self", "cls") else scope.get(outer), name, None)
        if outer
        else scope.get(name)
        for outer, name in set(re.findall(r"(?:(\w+)\.)?(\w+)\(", source))
    ]
    ours = [f for f in called if (getattr(f, "__module__", "") or "").startswith("cmfjax")]
    return depth > 0 and any(reaches_chex(f, depth - 1) for f in ours)


def test_every_public_function_of_arrays_asserts_with_chex():
    numeric = {name: f for name, f in public_functions() if takes_arrays(f)}
    assert {"cmfjax.training.Guard.update", "cmfjax.routing.decide"} <= numeric.keys()
    assert {name for name, f in numeric.items() if not reaches_chex(f)} <= ELEMENTWISE | CARRIERS


def test_the_walk_finds_a_function_without_assertions():
    def planted(x: jax.Array):
        return jnp.tanh(x)

    assert takes_arrays(planted) and not reaches_chex(planted)


def floats(*shape):
    return np.random.default_rng(0).uniform(0.1, 0.9, shape).astype(np.float32)


VALUE, ADVANTAGES, ATOMS = floats(2, 5), (floats(2, 3, 5),), np.arange(5, dtype=np.float32)
Q, ACTIONS, KEY = (floats(2, 3),), np.int32([[0], [2]]), jax.random.key(0)
STREAMS = (VALUE, ADVANTAGES, ATOMS)
ROUTER = routing.Router(
    *(floats(2, 5), floats(2, 1, 5) / 9, floats(2), floats(2), np.array([False, True])),
    *np.float32([0, 1, 1]),
)


def guarded_step(params, grads):
    anchors = training.ModelAnchors(lambda w, x: x @ w, floats(4, 2), np.arange(4))
    near = {"near": training.output_distance(anchors.apply, anchors.inputs, limit=9)}
    tx = training.guarded(optax.sgd(0.1), anchors, measurements=near)
    return tx.update(grads, tx.init(params), params)


def head(trunk, atoms):
    return dueling.DuelingHead((3, 2), chained=True).init_with_output(KEY, trunk, atoms)[0]


CASES = {
    "atom_statistics": (dueling.atom_statistics, VALUE, ADVANTAGES),
    "atoms_from_ranges": (
        partial(dueling.atoms_from_ranges, atom_count=3),
        np.float32([[0, 2, 1]]),
    ),
    "boltzmann": (partial(dueling.boltzmann, KEY), Q),
    "categorical_loss": (dueling.categorical_loss, VALUE, ADVANTAGES, ACTIONS, (VALUE,)),
    "center": (dueling.center, ADVANTAGES),
    "concat_q": (dueling.concat_q, VALUE, Q[0]),
    "decode_actions": (partial(dueling.decode_actions, branches=(3, 2)), ACTIONS),
    "diagnostics": (lambda *x: dueling.Diagnostics.init(1).update(*x), VALUE, ADVANTAGES, ACTIONS),
    "double_q_target": (dueling.double_q_target, STREAMS[:2], STREAMS[:2], ATOMS, 1.0, floats(2)),
    "double_q_returns": (dueling.double_q_returns, STREAMS[:2], STREAMS[:2], 1.0, floats(2)),
    "quantile_loss": (dueling.quantile_loss, VALUE, ADVANTAGES, ACTIONS, (VALUE,)),
    "encode_actions": (partial(dueling.encode_actions, branches=(3,)), ACTIONS),
    "epsilon_greedy": (partial(dueling.epsilon_greedy, KEY), Q, 0.5),
    "expected_q": (dueling.expected_q, *STREAMS),
    "gap_barrier": (dueling.gap_barrier, Q),
    "greedy": (dueling.greedy, Q),
    "head": (head, VALUE, ATOMS),
    "importance_weights": (dueling.importance_weights, floats(2)),
    "join_branch_major": (dueling.join_branch_major, ADVANTAGES),
    "linear_atoms": (partial(dueling.linear_atoms, count=3), floats(2), floats(2) + 1),
    "n_step_return": (dueling.n_step_return, VALUE, VALUE, VALUE > 0.5),
    "project": (dueling.project, VALUE, VALUE, ATOMS),
    "q_logits": (dueling.q_logits, VALUE, ADVANTAGES),
    "q_quantiles": (partial(dueling.q_quantiles, levels=[0.5]), *STREAMS),
    "q_variance": (dueling.q_variance, *STREAMS),
    "quantile_blend": (dueling.quantile_blend, *STREAMS, 0.5),
    "select_actions": (partial(dueling.select_actions, KEY), VALUE, ADVANTAGES * 2, ATOMS),
    "split_branch_major": (lambda x: dueling.split_branch_major(x, (1,), 5), ATOMS),
    "thompson": (partial(dueling.thompson, KEY), *STREAMS),
    "compare_logits": (kernels.compare_logits, VALUE, VALUE),
    "cross_entropy": (kernels.cross_entropy, VALUE, ACTIONS[:, 0]),
    "ordered_projection": (kernels.project, VALUE, VALUE, ATOMS),
    "kl_divergence": (kernels.kl_divergence, VALUE, VALUE),
    "decide": (routing.decide, ROUTER, VALUE),
    "digest": (loop.digest, VALUE),
    "guarded": (guarded_step, VALUE, VALUE),
    "mixed_rows": (lambda step: training.mixed_rows(KEY, step, (4,), (2,)), np.int32(1)),
}


@pytest.mark.parametrize("name", CASES)
def test_float32_stays_float32_under_x64(name):
    with jax.enable_x64():
        found = jax.eval_shape(*CASES[name])
    assert np.float64 not in [leaf.dtype for leaf in jax.tree.leaves(found)]


@pytest.mark.parametrize("name", CASES)
def test_strict_promotion(name):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jax.tree.leaves(jax.eval_shape(*CASES[name]))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_no_function_makes_a_nan_on_the_way(self):
        for name, (function, *arguments) in CASES.items():
            with jax.debug_nans():
                found = self.variant(function)(*arguments)
            expected = jax.jit(function)(*arguments)
            chex.assert_trees_all_close(found, expected, atol=1e-5, custom_message=name)


def test_the_forward_under_strict_promotion_and_x64(genome):
    model, tokens = load(genome), np.int32([[1, 2]])
    for mode in (jax.numpy_dtype_promotion("strict"), jax.enable_x64()):
        with mode:
            logits = jax.eval_shape(partial(forward, model.config), model.weights, tokens)
        assert logits.dtype == np.float32


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(InputError, match="share their batch and atoms"):
        dueling.center((floats(4, 3, 5), floats(1, 2, 7)))
    with pytest.raises(AssertionError, match="assert_shape"):
        routing.decide(replace(ROUTER, err_means=floats(1)), VALUE)
    with pytest.raises(InputError, match="step has shape"):
        training.shuffled_rows(KEY, np.arange(2), 4, 2)


def test_a_terminal_target_ignores_nan_in_the_next_state():
    streams = (np.float32([[0] * 3, [np.nan] * 3]), (np.zeros((2, 2, 3), np.float32),))
    given = (streams, streams, ATOMS[:3] - 1, np.float32([0, 1]), np.float32([1, 0]))
    [target] = jax.jit(dueling.double_q_target)(*given)
    np.testing.assert_allclose(target, [[1 / 3] * 3, [0, 0, 1]], atol=1e-6)
