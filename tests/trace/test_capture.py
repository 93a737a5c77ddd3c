import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax import trace
from cmfjax.errors import InputError


@jax.jit
def network(x, weights):
    def layer(x, work):
        index, weight = work
        return trace.tap(
            "activated", jnp.tanh(trace.tap("product", x @ weight, index)), index
        ), None

    x, _ = jax.lax.scan(layer, trace.tap("input", x), (jnp.arange(len(weights)), weights))
    return x.sum()


X, WEIGHTS = (
    np.ones(4, np.float32),
    np.random.default_rng(0).normal(size=(3, 4, 4)).astype(np.float32),
)


def test_a_function_that_was_already_compiled_is_captured_and_then_left_alone():
    before = network.lower(X, WEIGHTS).as_text()
    network(X, WEIGHTS)
    with trace.capture(["product"], layers=[0, 2]) as captured:
        network(X, WEIGHTS)
        assert "callback" in network.lower(X, WEIGHTS).as_text()
    assert list(captured.values) == [(0, "product"), (2, "product")]
    np.testing.assert_allclose(captured.values[0, "product"], X @ WEIGHTS[0], rtol=1e-5)
    assert network.lower(X, WEIGHTS).as_text() == before
    assert "callback" not in before


def test_taps_work_under_grad_and_repeats_are_stacked():
    with trace.capture("input") as captured:
        gradients = [jax.grad(network)(X * scale, WEIGHTS) for scale in (1, 2)]
    np.testing.assert_array_equal(captured.values[None, "input"], [X, 2 * X])
    np.testing.assert_allclose(gradients[0], jax.grad(network)(X, WEIGHTS), rtol=1e-5)


def test_a_users_own_stages_are_compared_in_the_order_they_ran(tmp_path):
    faulty = WEIGHTS.copy()
    faulty[1, 2, 3] += 0.5
    for name, weights in (("a", WEIGHTS), ("b", faulty)):
        with trace.capture() as captured:
            network(X, weights)
        trace.save(captured, tmp_path / name)
    first = trace.diff(tmp_path / "a", tmp_path / "b")["first_divergence"]
    assert (first["layer"], first["stage"], first["worst"]["position"]) == (1, "product", [3])


def test_saving_never_escapes_the_folder_or_loses_a_file(tmp_path):
    with pytest.raises(InputError, match="cannot be a file name"):
        trace.save(trace.Capture(calls={(None, "../x"): [X]}), tmp_path / "a")
    assert list(tmp_path.iterdir()) == []
    trace.save(trace.Capture(calls={(0, "old"): [X]}), tmp_path)
    newer = trace.Capture(calls={(None, "new"): [X]})
    with pytest.raises(InputError, match="already holds a trace"):
        trace.save(newer, tmp_path)
    trace.save(newer, tmp_path, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.bin", "trace.json"]
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        trace.save(newer, tmp_path, overwrite=True)


def trace_product_at_two_precisions(folder):
    x, weight = (
        jax.random.normal(jax.random.key(n), shape)
        for n, shape in enumerate([(64, 768), (768, 512)])
    )
    dense = jax.jit(
        lambda x, weight: trace.tap(
            "relu", jax.nn.relu(trace.tap("product", trace.tap("x", x) @ weight))
        )
    )
    for precision in ("highest", "default"):
        with jax.default_matmul_precision(precision), trace.capture() as captured:
            dense(x, weight)
        assert trace.save(captured, folder / precision)["precision"] == precision
    return trace.diff(folder / "highest", folder / "default", atol=1e-3)


def test_the_precision_is_recorded_and_a_difference_in_it_noted(tmp_path):
    assert trace_product_at_two_precisions(tmp_path)["notes"] == [
        "the traces differ in precision: highest and default"
    ]


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="only a GPU rounds products to TF32")
def test_a_product_at_lower_precision_is_named(tmp_path):
    assert trace_product_at_two_precisions(tmp_path)["first_divergence"]["stage"] == "product"


def test_a_tap_under_checkpoint_and_grad_is_recorded_once():
    with trace.capture() as plain:
        expected = jax.grad(network)(X, WEIGHTS)
    with trace.capture() as recomputed:
        found = jax.jit(jax.grad(jax.checkpoint(network)))(X, WEIGHTS)
    assert list(recomputed.calls) == list(plain.calls)
    assert {len(calls) for calls in recomputed.calls.values()} == {1}
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_pytrees_and_nested_names(tmp_path):
    def block(x):
        trace.tap("encoder/attention", {"q": x, "cache": (2 * x, jax.random.key(1))})
        return trace.tap("encoders", x)

    for name, x in (("a", X), ("b", X + 1)):
        with trace.capture("encoder") as captured:
            jax.jit(block)(x)
        trace.save(captured, tmp_path / name)
    names = [f"encoder/attention/{leaf}" for leaf in ("cache/0", "cache/1", "q")]
    assert [stage for _, stage in captured.values] == names
    rows = trace.diff(tmp_path / "a", tmp_path / "b", stages="encoder/attention/cache")["stages"]
    assert [(r["stage"], r["status"]) for r in rows] == [
        (names[0], "different"),
        (names[1], "equal"),
    ]


@pytest.mark.parametrize(
    ("a", "b", "status"),
    [
        (np.uint32([4_000_000_000]), np.uint32([4_000_000_100]), "different_beyond_float32"),
        (np.float64([1]), np.float64([1 + 1e-9]), "different_beyond_float32"),
        (np.float64([1 + 1e-9]), np.float64([1 + 1e-9]), "equal"),
        (np.ones((2, 3)), np.ones((3, 2)), "different_shape"),
        (np.ones((1, 2, 3)), np.ones(6, np.int32), "equal"),
    ],
)
def test_what_float32_files_cannot_show(tmp_path, a, b, status):
    for name, value in (("a", a), ("b", b)):
        with trace.capture() as captured:
            trace.tap("x", value)
        trace.save(captured, tmp_path / name)
    exact, loose = (trace.diff(tmp_path / "a", tmp_path / "b", atol=atol) for atol in (None, 0))
    assert (exact["stages"][0]["status"], exact["notes"]) == (status, [])
    assert any("cannot tell" in note for note in loose["notes"]) == ("float32" in status)
