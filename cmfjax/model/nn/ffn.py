"""The feed-forward half of a layer: one gated FFN, or a mixture of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax._numeric.integers import ceil_div
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.elementwise import rms_norm
from cmfjax.model.nn.weights import Ffn, Moe, TokenBranch
from cmfjax.trace.taps import Tap, untapped

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}
_MAX_BLOCK_ROWS, _SYMBOLIC_BLOCK_ROWS = 128, 8
# About where an H100 takes as long to multiply by a bfloat16 matrix as to read it.
_MAX_DENSE_TOKENS = 256


def gated_ffn(config: ModelConfig, ffn: Ffn, x: jax.Array, tap: Tap) -> jax.Array:
    gate = tap("ffn_gate", ffn.gate(x, config.precision))
    up = tap("ffn_up", ffn.up(x, config.precision))
    activated = tap("ffn_silu", _ACTIVATIONS[config.activation](gate))
    return ffn.down(tap("ffn_swigl", activated * up), config.precision)


def token_branch(
    config: ModelConfig, branch: TokenBranch, x: jax.Array, embedding: jax.Array, ids: jax.Array
) -> jax.Array:
    projected = branch.from_embedding(embedding, config.precision) * config.hidden**-0.5
    own = branch.table.rows(ids) * config.token_width**0.5
    token = (rms_norm(config, branch.embedding_norm, projected) + own) * 0.5**0.5
    gate = _ACTIVATIONS[config.activation](branch.gate(x, config.precision))
    return rms_norm(config, branch.out_norm, branch.out(gate * token, config.precision))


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


def _run_chosen(config: ModelConfig, bank: Ffn, tokens: jax.Array, chosen: jax.Array) -> jax.Array:
    """The output `[N * k, H]` of each token's `k` chosen experts.

    Every shape is static and is sized by the trunk's experts. So a token's result depends neither
    on where its neighbours went, nor on how many experts have been grown.
    """
    assert config.moe is not None
    trunk = config.moe.experts
    if jax.export.is_symbolic_dim(chosen.size):
        return _in_blocks(config, bank, tokens, chosen, _SYMBOLIC_BLOCK_ROWS, lax.map)
    if jax.default_backend() == "cpu":
        block = min(max(chosen.size // (2 * trunk), 1), _MAX_BLOCK_ROWS)
        return _in_blocks(config, bank, tokens, chosen, block, lax.map)
    if trunk <= 2 * chosen.size and len(tokens) <= _MAX_DENSE_TOKENS:
        return _through_every_expert(config, bank, tokens, chosen)
    block = ceil_div(chosen.size, trunk)
    at_once = partial(_in_groups, _most_blocks(chosen.size, trunk, block))
    # Recomputed, or a backward pass would keep each layer's gathered matrices.
    in_blocks = partial(_in_blocks, config, block=block, run=at_once)
    return jax.checkpoint(in_blocks)(bank, tokens, chosen)


def _most_blocks(choices: int, experts: int, block: int) -> int:
    return (choices + experts * (block - 1)) // block


def _in_blocks(
    config: ModelConfig,
    bank: Ffn,
    tokens: jax.Array,
    chosen: jax.Array,
    block: int,
    run: Callable[..., jax.Array],
) -> jax.Array:
    """Lay the tokens out by expert in blocks of one size, and give `run` the blocks."""
    experts, choices = len(jax.tree.leaves(bank)[0]), chosen.reshape(-1)
    blocks = _most_blocks(choices.size, experts, block)
    member = jax.nn.one_hot(choices, experts, dtype=jnp.int32)
    needed = ceil_div(member.sum(0), block)
    ends = jnp.cumsum(needed)
    rank = (jnp.cumsum(member, 0) * member).sum(1) - 1
    slots = (ends - needed)[choices] * block + rank
    inputs = jnp.zeros((blocks * block, tokens.shape[1]), tokens.dtype)
    inputs = inputs.at[slots].set(jnp.repeat(tokens, chosen.shape[1], 0), unique_indices=True)
    owners = (ends[None] <= jnp.arange(blocks)[:, None]).sum(1).clip(max=experts - 1)

    def run_block(work: tuple[jax.Array, jax.Array]) -> jax.Array:
        owner, rows = work
        return gated_ffn(config, jax.tree.map(lambda leaf: leaf[owner], bank), rows, untapped)

    outputs = run(run_block, (owners, inputs.reshape(blocks, block, -1)))
    return outputs.reshape(blocks * block, -1).at[slots].get(unique_indices=True)


def _in_groups(size: int, function: Callable[[Any], jax.Array], items: Any) -> jax.Array:
    """`lax.map` as one batched product for every `size` items. Only growth needs a second."""
    count = len(jax.tree.leaves(items)[0])

    def group(start: int) -> jax.Array:
        def cut(leaf: jax.Array) -> jax.Array:
            part = leaf[start : start + size]
            return jnp.pad(part, [(0, size - len(part))] + [(0, 0)] * (leaf.ndim - 1))

        return jax.vmap(function)(jax.tree.map(cut, items))

    return jnp.concatenate([*map(group, range(0, count, size))])[:count]


def _through_every_expert(
    config: ModelConfig, bank: Ffn, tokens: jax.Array, chosen: jax.Array
) -> jax.Array:
    """For few tokens that reach most experts: reading the bank once costs less than gathering."""
    assert config.moe is not None
    outputs = _in_groups(
        config.moe.experts, lambda ffn: gated_ffn(config, ffn, tokens, untapped), bank
    )
    picked = outputs.at[chosen, jnp.arange(len(tokens))[:, None]].get(unique_indices=True)
    return picked.reshape(chosen.size, -1)
