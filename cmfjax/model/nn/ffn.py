"""The feed-forward half of a layer: one gated FFN, or a mixture of them."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.integers import ceil_div
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.weights import Ffn, Moe
from cmfjax.taps import Tap, untapped

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}
_MAX_BLOCK_ROWS, _SYMBOLIC_BLOCK_ROWS = 128, 8


def gated_ffn(config: ModelConfig, ffn: Ffn, x: jax.Array, tap: Tap) -> jax.Array:
    gate = tap("ffn_gate", ffn.gate(x, config.precision))
    up = tap("ffn_up", ffn.up(x, config.precision))
    activated = tap("ffn_silu", _ACTIVATIONS[config.activation](gate))
    return ffn.down(tap("ffn_swigl", activated * up), config.precision)


def mixture(config: ModelConfig, moe: Moe, x: jax.Array, tap: Tap) -> jax.Array:
    assert config.moe is not None
    scores = ranked = moe.router(x, config.precision)
    if moe.admitted is not None:
        ranked = jnp.where(jnp.broadcast_to(moe.admitted, scores.shape), scores, -jnp.inf)
    best, chosen = lax.top_k(ranked, config.moe.top_k)
    if config.moe.renormalise or (config.moe.resonance and config.moe.top_k == 1):
        shares = jax.nn.softmax(best)
    else:
        shares = jnp.exp(best - jax.nn.logsumexp(scores, -1, keepdims=True))
    tap("moe_router", shares)
    tap("moe_router_indices", chosen.astype(jnp.float32))
    tokens = x.reshape(-1, x.shape[-1])
    outputs = _run_chosen(config, moe.experts, tokens, chosen.reshape(-1, config.moe.top_k))
    mixed = (outputs.reshape(*chosen.shape, -1) * shares[..., None]).sum(-2)
    if moe.shared is None:
        return mixed
    shared = gated_ffn(config, moe.shared, x, untapped)
    if moe.shared_gate is not None:
        shared *= jax.nn.sigmoid(moe.shared_gate(x, config.precision))
    return mixed + shared


def _block_rows(choices: int, experts: int) -> int:
    if jax.export.is_symbolic_dim(choices):
        return _SYMBOLIC_BLOCK_ROWS
    return min(max(choices // (2 * experts), 1), _MAX_BLOCK_ROWS)


def _run_chosen(config: ModelConfig, bank: Ffn, tokens: jax.Array, chosen: jax.Array) -> jax.Array:
    """The output `[N * k, H]` of each token's `k` chosen experts, and of no others.

    Tokens are laid out by expert in blocks of one size. Shapes are then static, and a token's
    result does not depend on where its neighbours went.
    """
    experts, choices = len(jax.tree.leaves(bank)[0]), chosen.reshape(-1)
    assert config.moe is not None
    # Sized by the trunk's experts, so that growing more changes no product's shape.
    block = _block_rows(choices.size, config.moe.experts)
    blocks = (choices.size + experts * (block - 1)) // block
    member = jax.nn.one_hot(choices, experts, dtype=jnp.int32)
    needed = ceil_div(member.sum(0), block)
    ends = jnp.cumsum(needed)
    rank = (jnp.cumsum(member, 0) * member).sum(1) - 1
    slots = (ends - needed)[choices] * block + rank
    inputs = jnp.zeros((blocks * block, tokens.shape[1]), tokens.dtype)
    inputs = inputs.at[slots].set(jnp.repeat(tokens, chosen.shape[1], 0), unique_indices=True)
    owners = jnp.searchsorted(ends, jnp.arange(blocks), side="right").clip(max=experts - 1)

    def run_block(work: tuple[jax.Array, jax.Array]) -> jax.Array:
        owner, rows = work
        return gated_ffn(config, jax.tree.map(lambda leaf: leaf[owner], bank), rows, untapped)

    outputs = lax.map(run_block, (owners, inputs.reshape(blocks, block, -1)))
    return outputs.reshape(blocks * block, -1)[slots]
