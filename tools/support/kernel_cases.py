"""Operands for each kernel, and the float64 formulas that its results must match."""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy.special import softmax

from cmfjax import kernels
from cmfjax.kernels import fused_attention, moments, quantised, selection
from cmfjax.kernels.linear_entropy import linear_cross_entropy, linear_kl_divergence
from cmfjax.kernels.paged import Walk, paged_attention

_KERNELS = ChainMap(*map(vars, (kernels, fused_attention, moments, quantised, selection)))


@dataclass(frozen=True)
class Case:
    kernel: str
    operands: tuple
    formula: Callable
    """The textbook definition. JAX differentiates it, in float64."""
    differentiated: tuple[int, ...] = ()
    note: str = ""
    tolerance: float = 1e-5
    """Relative, and beyond the rounding of a result to its own dtype."""
    call: Callable | None = None
    """What reaches the kernel, if not the function of its name."""

    def __str__(self):
        largest = max(self.operands, key=np.size)
        shape = "x".join(map(str, largest.shape))
        return " ".join(filter(None, [self.kernel, f"{largest.dtype}[{shape}]", self.note]))

    def function(self, impl):
        """From the operands to the results and, where the kernel has them, the gradients."""
        return self._with_gradients(partial(self.call or _KERNELS[self.kernel], impl=impl))

    def _with_gradients(self, function):
        def run(*operands):
            def of(*varied):
                given = dict(zip(self.differentiated, varied, strict=True))
                return function(*(given.get(index, x) for index, x in enumerate(operands)))

            if not self.differentiated:
                return jax.tree.leaves(of())
            result, backward = jax.vjp(of, *(operands[index] for index in self.differentiated))
            weights = 1 + jnp.arange(result.size).reshape(result.shape) % 3
            return [result, *backward(weights.astype(result.dtype))]

        return run

    def expected(self):
        with jax.enable_x64():
            wide = [x.astype(float) if x.dtype.kind not in "biu" else x for x in self.operands]
            return jax.device_get(jax.jit(self._with_gradients(self.formula))(*wide))

    def error(self, results, expected):
        """The largest error as a share of what is allowed: above 1 is wrong."""
        found, wanted = ([np.asarray(x, float) for x in side] for side in (results, expected))
        if self.kernel == "compare_logits":
            meaningful = (wanted[0] >= 0) & (wanted[1] >= 0)
            for side in (found, wanted):
                side[2:] = [np.where(meaningful, x, 0) for x in side[2:]]
        pairs = zip(found, wanted, results, strict=True)
        return max(_error(x, y, self._allowed(result.dtype)) for x, y, result in pairs)

    def _allowed(self, dtype):
        if jnp.issubdtype(dtype, jnp.integer):
            return 1e-12
        return self.tolerance + float(jnp.finfo(dtype).eps) / 2


def _error(found, wanted, allowed):
    """Each value is allowed a share of itself and of the typical value, whose sum may cancel."""
    finite = np.isfinite(wanted)
    if found.shape != wanted.shape or not np.array_equal(found[~finite], wanted[~finite], True):
        return np.inf
    found, wanted = found[finite], wanted[finite]
    scale = np.abs(wanted) + np.sqrt(np.mean(wanted**2)) + 1e-30
    return float(np.nan_to_num(np.abs(found - wanted) / (allowed * scale), nan=np.inf).max())


def _comparison(old, new):
    tops = [jnp.where(jnp.isfinite(x).all(-1), x.argmax(-1), -1) for x in (old, new)]
    drift = jnp.abs(jax.nn.log_softmax(new) - jax.nn.log_softmax(old)).max(-1)
    return *tops, jax.nn.logsumexp(old, -1), jax.nn.logsumexp(new, -1), drift


def _cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]


def _kl_divergence(target, logits):
    shares = jax.nn.softmax(target)
    ratio = jax.nn.log_softmax(target) - jax.nn.log_softmax(logits)
    return (shares * jnp.where(shares == 0, 0, ratio)).sum(-1)


def _expected_q(value, advantage, atoms):
    logits = _action_logits(value, advantage)
    return jnp.einsum("baz,bz->ba", jax.nn.softmax(logits), jnp.broadcast_to(atoms, value.shape))


def _action_logits(value, advantage):
    return value[:, None] + advantage - advantage.mean(1, keepdims=True)


def _quantiles(value, advantage, atoms, levels):
    cdf = jax.nn.softmax(_action_logits(value, advantage)).cumsum(-1)[:, :, None]
    before = (cdf < levels[None, None, :, None]).sum(-1)
    found = jnp.take_along_axis(jnp.broadcast_to(atoms, value.shape)[:, None], before, -1)
    return jnp.where(jnp.isnan(cdf[..., -1]), jnp.nan, found)


def _thompson_scores(value, advantage, atoms, noise, t):
    index = (_action_logits(value, advantage) + noise).argmax(-1)
    drawn = jnp.take_along_axis(jnp.broadcast_to(atoms, value.shape), index, -1)
    return (1 - t[:, None]) * _expected_q(value, advantage, atoms) + t[:, None] * drawn


def _advantage_moments(advantage):
    means = advantage.mean((1, 2))
    return means, advantage.var(1).mean(-1), advantage.mean(-1) - means[:, None]


def _project(targets, probs, atoms):
    def one(targets, probs, atoms):
        shares = jax.vmap(lambda hat: jnp.interp(targets, atoms, hat))(jnp.eye(len(atoms)))
        return shares @ probs

    rows = targets, probs, jnp.broadcast_to(atoms, (len(probs), atoms.shape[-1]))
    return jax.lax.map(lambda row: one(*row), rows, batch_size=256)


def _reconstruction_errors(points, means, bases):
    offsets = points[:, None] - means[None]
    rebuilt = jnp.einsum("bcr,crh->bch", jnp.einsum("bch,crh->bcr", offsets, bases), bases)
    return jnp.square(offsets - rebuilt).sum(-1)


def _int8_product(values, scales, x):
    return x @ (values * scales[:, None]).T


def _int4_product(nibbles, scales, x):
    codes = jnp.stack([nibbles % 16, nibbles // 16], -1).reshape(*scales.shape, 32)
    return x @ ((codes - 8.0) * scales[..., None]).reshape(len(scales), -1).T


def _attention(q, k, v, mask):
    k, v = (jnp.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) / q.shape[-1] ** 0.5
    return jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf)) @ v


def _normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def vocabulary_cases(rows, size, dtype=np.float32, awkward=False):
    """`awkward` needs 6 rows."""
    old = 3 * _normal(0, rows, size)
    new = old + _normal(1, rows, size)
    labels = np.random.default_rng(2).integers(size, size=rows, dtype=np.int32)
    if awkward:
        old[0, [size // 3, size // 3 + 1, size - 1]] = new[0, -1] = 20  # ties; a peak at the edge
        old[1], new[1] = old[1] + 1000, new[1] - 1000
        new[2, size // 2] = np.nan
        old[3, : size - 9] = new[3, : size - 9] = -np.inf  # whole tiles are ruled out
        old[4], new[4] = 0, 0
        old[5, -1] = -np.inf
        labels[[0, 1, 3]] = size - 1, 0, size - 2
    old, new, note = old.astype(dtype), new.astype(dtype), "with ties and NaN" * awkward
    return [
        Case("compare_logits", (old, new), _comparison, (), note),
        Case("cross_entropy", (new, labels), _cross_entropy, (0,), note),
        Case("kl_divergence", (old, new), _kl_divergence, (1,), note),
    ]


def head_cases(rows, size, width):
    """The losses as training calls them: from hidden states, in chunks of half the rows or less."""
    matrix, (target, hidden) = _normal(0, width, size) / width**0.5, _normal(1, 2, rows, width)
    labels = np.random.default_rng(2).integers(size, size=rows, dtype=np.int32)

    def in_chunks(loss):
        def call(matrix, *operands, impl):
            head = Partial(lambda matrix, x: jnp.dot(x, matrix, precision="highest"), matrix)
            return loss(head, *operands, most_logits=rows // 2 * size, impl=impl)

        return {"call": call, "note": "through a head", "tolerance": 1e-4}

    return [
        Case(
            "cross_entropy",
            (matrix, hidden, labels),
            lambda matrix, hidden, labels: _cross_entropy(hidden @ matrix, labels),
            (1,),
            **in_chunks(linear_cross_entropy),
        ),
        Case(
            "kl_divergence",
            (matrix, target, hidden),
            lambda matrix, target, hidden: _kl_divergence(target @ matrix, hidden @ matrix),
            (2,),
            **in_chunks(linear_kl_divergence),
        ),
    ]


def dueling_case(samples, actions, count, awkward=False):
    value, advantage = _normal(0, samples, count), 2 * _normal(1, samples, actions, count)
    atoms = np.linspace(-2, 10, count, dtype=np.float32)
    if awkward:
        advantage[0], advantage[1, 0, -1], value[2, 0] = 0, np.nan, -np.inf
        atoms = atoms[None] + _normal(2, samples, 1)
    note = "with ties and NaN" * awkward
    return Case("expected_q", (value, advantage, atoms), _expected_q, (0, 1, 2), note)


def agent_cases(samples, actions, count, awkward=False):
    """Selection, the diagnostics and the projection."""
    value, advantage, atoms = dueling_case(samples, actions, count, awkward).operands
    rng, note = np.random.default_rng(3), "with ties and NaN" * awkward
    noise = rng.gumbel(size=advantage.shape).astype(np.float32)
    levels, t = np.array([0.1, 0.5, 0.9], np.float32), rng.random(samples, np.float32)

    # A choice between two atoms that rounding could turn would not test the kernel.
    logits = _action_logits(value.astype(float), advantage.astype(float))
    cdf, leaders = softmax(logits, -1).cumsum(-1), np.sort(logits + noise)[..., -2:]
    close = np.diff(leaders) < 1e-4
    for level in levels:
        close |= (np.abs(cdf - level) < 1e-5).any(-1, keepdims=True)
    close = close.any((1, 2))
    for x in (value, advantage, noise):
        x[close] = x[~close][-1]

    targets = (3 * _normal(4, samples, count) + 4).astype(np.float32)
    probs = softmax(_normal(5, samples, count), -1)
    if awkward:
        targets[0], targets[1, 0], probs[2, -1] = atoms[0], np.inf, np.nan
    return [
        Case("quantiles", (value, advantage, atoms, levels), _quantiles, (), note),
        Case("thompson_scores", (value, advantage, atoms, noise, t), _thompson_scores, (), note),
        Case("advantage_moments", (advantage,), _advantage_moments, (), note),
        Case("project", (targets, probs, atoms), _project, (), note),
    ]


def router_case(count, classes, rank, width, awkward=False):
    points, means = _normal(0, count, width), _normal(1, classes, width)
    bases = np.linalg.qr(_normal(2, classes, width, rank))[0].swapaxes(1, 2).copy()
    if awkward:
        points[0], points[1, -1], bases[-1, 1:] = means[0], np.nan, 0
    note = "with NaN" * awkward
    return Case("reconstruction_errors", (points, means, bases), _reconstruction_errors, (), note)


def product_cases(rows, columns, awkward=False):
    rng, x = np.random.default_rng(0), _normal(1, 1, columns)
    values = rng.integers(-128, 128, (rows, columns), np.int8)
    nibbles = rng.integers(0, 256, (rows, columns // 32, 16), np.uint8)
    row_scales, group_scales = _normal(2, rows), _normal(3, rows, columns // 32)
    if awkward:
        row_scales[-2] = group_scales[-2, -1] = np.nan
    return [
        Case("int8_product", (values, row_scales, x), _int8_product, (), "with NaN" * awkward),
        Case("int4_product", (nibbles, group_scales, x), _int4_product, (), "with NaN" * awkward),
    ]


def attention_case(batch, heads, kv_heads, length, width):
    q, k, v = (
        _normal(seed, batch, count, length, width).astype(jnp.bfloat16)
        for seed, count in enumerate((heads, kv_heads, kv_heads))
    )
    causal = np.tri(length, dtype=bool)[None]
    return Case("bf16_attention", (q, k, v, causal), _attention, tolerance=2**-5)


def _paged_attention(window, softcap, q, keys, values, *tables):
    """Every block of a group at once, under one softmax."""
    walk, sharing = Walk(*tables), q.shape[2] // keys.shape[1]
    k, v = (
        jnp.repeat(x, sharing, 1)[walk.pages].swapaxes(3, 4).reshape(len(q), -1, *q.shape[2:])
        for x in (keys.mT, values)
    )
    block = k.shape[1] // walk.pages.shape[1]
    at = (walk.block_starts[..., None] + jnp.arange(block)[None, None]).reshape(len(q), 1, -1)
    distance = walk.positions[..., None] - at
    owned = walk.owners[..., None] == jnp.repeat(walk.block_owners, block, 1)[:, None]
    scores = jnp.einsum("gqhd,gkhd->ghqk", q, k) / q.shape[-1] ** 0.5
    scores = softcap * jnp.tanh(scores / softcap) if softcap else scores
    visible = owned & (distance >= 0) & (distance < (window or jnp.inf))
    return jnp.einsum("ghqk,gkhd->gqhd", jax.nn.softmax(scores, where=visible[:, None]), v)


def paged_case(groups, length, heads, kv_heads, width, blocks, narrow=False, awkward=False):
    """Pages in any order. With `awkward`, two sequences share each group, and a window applies."""
    rng, count = np.random.default_rng(0), groups * blocks * 4
    q = _normal(0, groups, length, heads, width)
    keys, values = _normal(1, count, kv_heads, width, 16), _normal(2, count, kv_heads, 16, width)
    block_owners = np.tile(np.arange(blocks) == blocks - 1, (groups, 1)) * awkward
    owners = np.tile(np.arange(length) % 2, (groups, 1)) * awkward
    positions = rng.integers(0, np.where(owners, 64, 64 * (blocks - awkward)))
    starts = np.where(block_owners, 0, 64 * np.arange(blocks)[None])
    pages = rng.permutation(count).reshape(groups, blocks, 4)
    tables = positions, owners, np.full(groups, blocks), pages, starts, block_owners
    limits = {"window": 50, "softcap": 3.0} if awkward else {"window": None, "softcap": None}

    def call(q, keys, values, *tables, impl):
        stored = (x.view(jnp.uint16) if narrow else x for x in (keys, values))
        return paged_attention(q, *stored, Walk(*tables), scale=width**-0.5, impl=impl, **limits)

    floats = (x.astype(jnp.bfloat16) if narrow else x for x in (keys, values))
    operands = q, *floats, *(x.astype(np.int32) for x in tables)
    formula, note = partial(_paged_attention, *limits.values()), f"{length} queries a group"
    return Case("paged_attention", operands, formula, (), note, 2**-5 if narrow else 1e-5, call)


def paged_cases(large):
    """Decoding and prompts. The large ones have the heads of an 8B model."""
    if large:
        return [paged_case(64, 1, 32, 8, 128, 4, True), paged_case(16, 64, 32, 8, 128, 4, True)]
    return [
        paged_case(3, 1, 4, 2, 16, 2, narrow=True),
        paged_case(2, 40, 6, 2, 32, 3, awkward=True),
    ]


def awkward_cases():
    """One for each kernel: sizes that fill no tile evenly, with ties, NaN and infinity."""
    return [
        *vocabulary_cases(6, 4096 + 301, awkward=True),
        dueling_case(131, 5, 11, awkward=True),
        router_case(3, 2, 5, 200, awkward=True),
        *product_cases(131, 320, awkward=True),
        *agent_cases(131, 3, 7, awkward=True),
    ]


def tiny_cases():
    """About the least that each kernel takes."""
    return [
        *vocabulary_cases(2, 7),
        dueling_case(2, 1, 2),
        router_case(1, 1, 1, 128),
        *product_cases(128, 128),
        attention_case(1, 4, 2, 4, 8),
        paged_case(1, 1, 2, 1, 16, 1),
        *agent_cases(2, 2, 2),
    ]


def small_cases():
    """Less than a tile, exactly one tile of 16-bit logits, and chunks that need padding."""
    return [*tiny_cases(), *vocabulary_cases(2, 2048, jnp.bfloat16), *head_cases(5, 200, 16)]


def model_cases():
    """The sizes of SmolLM2 and of larger models, up to the most that each kernel takes."""
    cases = [
        *vocabulary_cases(256, 49152),
        *vocabulary_cases(256, 151936, jnp.bfloat16),
        *vocabulary_cases(256, 50257),
        dueling_case(32768, 18, 51),
        *agent_cases(8192, 18, 51),
        router_case(64, 3, 64, 576),
        router_case(64, 3, 64, 8192),
        *product_cases(49152, 576),
        *product_cases(14336, 4096),
    ]
    # Among millions of values, the worst of the float32 reference is itself off by over 1e-5.
    return [replace(case, tolerance=1e-4) for case in cases]
