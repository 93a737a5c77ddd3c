"""The one arrangement that a view may have: building it, and checking a row against it."""

import json
from collections.abc import Sequence

import numpy as np

from cmfjax._numeric.integers import ceil_div
from cmfjax.training.strict.domain import Domain
from cmfjax.training.strict.fields import digest, require
from cmfjax.training.strict.views import (
    IGNORED,
    NO_NODE,
    Branch,
    Columns,
    NodeKind,
    View,
    expect,
    parse_view,
)


def view_identity(
    *,
    data_manifest_hash: str,
    example_id: str,
    final_split: str,
    tokenizer_hash: str,
    tokenizer_revision: str,
    mask_policy_hash: str,
    training_seed: int,
    epoch_index: int = 0,
    variant_index: int = 0,
) -> bytes:
    """A view's logical identity, which says where it came from and does not hash its bytes."""
    source = [data_manifest_hash, example_id, final_split, tokenizer_hash, tokenizer_revision]
    pair = [
        "dlm-new/training-view-identity/v1",
        [*source, mask_policy_hash, training_seed, epoch_index, variant_index],
    ]
    return digest(json.dumps(pair, separators=(",", ":"), ensure_ascii=False).encode())


def _derived_columns(
    tokens: np.ndarray,
    length: int,
    block_size: int,
    answer_start: int,
    masked: np.ndarray,
    context: int,
    branches: Sequence[Branch],
) -> dict[str, np.ndarray]:
    """The columns that follow from the tokens, the header and the masked positions."""
    window, text = len(tokens), np.arange(length)
    slots, positions = np.arange(window), np.zeros(window, np.int64)
    kinds, parents = np.full(window, NodeKind.PADDING.value), np.full(window, NO_NODE)
    retention, branch_labels, branch_ids = (np.full(window, v) for v in (IGNORED, IGNORED, -1))

    positions[:length], kinds[:length], parents[:length] = text, NodeKind.MEMORY, text - 1
    retention[answer_start - 1 : length - 1] = tokens[answer_start:length]

    blocks, offsets = np.divmod(text, min(block_size, length))
    order, second = np.lexsort((masked, blocks)), slice(length, 2 * length)
    slots[second], positions[second] = length + order, order
    kinds[second] = np.where(masked[order], NodeKind.MASK, NodeKind.VISIBLE)
    parents[second] = np.where(offsets == 0, text - 1, length + text - 1)

    for index, (begin, _, answer, end, _) in enumerate(branches):
        nodes = np.arange(begin, end)
        positions[nodes], kinds[nodes] = context + nodes - begin, NodeKind.VISIBLE
        parents[nodes] = np.where(nodes == begin, context - 1, nodes - 1)
        branch_labels[answer - 1 : end - 1] = tokens[answer:end]
        branch_ids[answer - 1 : end - 1] = index
    return {
        "retention_labels": retention,
        "branch_labels": branch_labels,
        "branch_ids": branch_ids,
        "source_slots": slots,
        "logical_positions": positions,
        "kinds": kinds,
        "parents": parents,
    }


def _choose_masks(domain: Domain, identity: bytes, length: int) -> list[int]:
    seed = domain.training_seed.encode()
    ranked = sorted(range(length), key=lambda position: digest(identity, position, seed))
    return ranked[: ceil_div(length * domain.mask_permille, 1000)]


def build_view(
    domain: Domain,
    tokens: Sequence[int],
    answer_start: int,
    *,
    identity: bytes | None = None,
    masked: Sequence[int] | None = None,
    branches: Sequence[tuple[Sequence[int], Sequence[int]]] = (),
    shared_context_end: int | None = None,
    prefix_extent: int = 0,
) -> View:
    """Lay out `tokens`, whose answer begins at `answer_start`.

    Args:
        identity: From `view_identity`. By default, the digest of the tokens.
        masked: Positions to mask. By default `mask_permille` of them, rounded up, are chosen by
            a hash of the identity and the training seed.
        branches: None or three pairs (tail, answer). Each continues the first
            `shared_context_end` tokens, which by default are all before the answer.
    """
    length, branch_tokens = len(tokens), [t for pair in branches for part in pair for t in part]
    needed = 2 * length + len(branch_tokens)
    require(len(branches) in (0, 3), f"a view has no branches or three, not {len(branches)}")
    require(needed <= domain.window, f"the view needs a window of {needed}, not {domain.window}")
    require(1 <= answer_start <= length, f"answer_start must be in 1..{length}")
    require(min([*tokens, *branch_tokens]) >= 0, "token ids cannot be negative")
    source_identity = digest(*tokens)
    identity = identity or source_identity
    masked = _choose_masks(domain, identity, length) if masked is None else masked
    require(all(0 <= p < length for p in masked), f"masked positions must be below {length}")
    is_masked = np.isin(np.arange(length), masked)

    context = answer_start if shared_context_end is None else shared_context_end
    context, begin, placed = context if branches else 0, 2 * length, []
    for tail, answer in branches:
        middle, end = begin + len(tail), begin + len(tail) + len(answer)
        placed.append(Branch(begin, middle, middle, end, context + len(tail)))
        begin = end

    def column(start: int, values: Sequence[int] | np.ndarray, fill: int) -> np.ndarray:
        return np.pad(values, (start, domain.window - start - len(values)), constant_values=fill)

    source = np.array(tokens, np.int64)
    second = np.where(is_masked, domain.mask_id, source)
    ids = column(0, [*source, *second, *branch_tokens], domain.pad_id)
    columns = Columns(
        token_ids=ids,
        mask_labels=column(length, np.where(is_masked, source, IGNORED), IGNORED),
        mask_weights=column(length, is_masked / max(is_masked.sum(), 1), 0).astype(np.float32),
        ar_labels=column(0, source[1:], IGNORED),
        **_derived_columns(
            ids, length, domain.block_size, answer_start, is_masked, context, placed
        ),
    )
    view = View(
        identity=identity,
        source_identity=source_identity,
        source_length=length,
        block_size=domain.block_size,
        prefix_extent=prefix_extent,
        answer_start=answer_start,
        shared_context_end=context,
        branches=tuple(placed),
        columns=columns,
    )
    return parse_view(view.to_bytes())


def _expect_everywhere(holds: np.ndarray, fault: str) -> None:
    expect(holds.all(), f"{fault} at index {holds.argmin()}")


def _check_geometry(view: View, domain: Domain) -> None:
    length, window = view.source_length, view.window
    expect(window == domain.window, f"has a window of {window}, and the domain {domain.window}")
    expect(view.block_size == domain.block_size, "has another block_size than the domain")
    expect(2 * length <= window, f"has no room for two copies of its {length} source tokens")


def validate_natively(view: View, domain: Domain) -> None:
    """Only the rules of xlog's native admission, and that every value fits the device's int32."""
    _check_geometry(view, domain)
    columns = view.columns
    for name, column in columns._asdict().items():
        if column.dtype.kind == "i":
            _expect_everywhere(column == column.astype(np.int32), f"has {name} beyond int32")

    def are_marked(tokens: np.ndarray) -> np.ndarray:
        padded = (columns.kinds != NodeKind.PADDING) | (tokens == domain.pad_id)
        return padded & ((columns.kinds != NodeKind.MASK) | (tokens == domain.mask_id))

    # xlog reads tokens in slot order. The rows that it builds need node order.
    if not are_marked(columns.token_ids.take(columns.source_slots, mode="clip")).all():
        _expect_everywhere(are_marked(columns.token_ids), "lacks pad_id or mask_id")


def validate_view(view: View, domain: Domain) -> None:
    """Check that `view` belongs to `domain`, and that its columns agree with one another."""
    _check_geometry(view, domain)
    columns, length, window = view.columns, view.source_length, view.window
    tokens = columns.token_ids
    _expect_everywhere((tokens >= 0) & (tokens < 2**31), "has a token id out of range")
    in_range = (columns.ar_labels >= 0) & (columns.ar_labels < 2**31)
    _expect_everywhere(in_range | (columns.ar_labels == IGNORED), "has an ar_label out of range")

    second = slice(length, 2 * length)
    masked, source = columns.mask_labels[second] != IGNORED, tokens[:length]
    labels = np.full(window, IGNORED)
    labels[second] = np.where(masked, source, IGNORED)
    _expect_everywhere(columns.mask_labels == labels, "has a mask label that is not its source")
    weights = columns.mask_weights
    weighted = np.where(labels >= 0, np.isfinite(weights) & (weights > 0), weights == 0)
    _expect_everywhere(weighted, "needs a positive, finite weight at masks only; see mask_weights")
    header = (length, view.block_size, view.answer_start)
    derived = _derived_columns(tokens, *header, masked, view.shared_context_end, view.branches)
    for name, wanted in derived.items():
        _expect_everywhere(getattr(columns, name) == wanted, f"has the wrong {name}")

    # Kinds are in node order and tokens in slot order. xlog's admission compares them directly.
    read, kinds = tokens[columns.source_slots], columns.kinds
    _expect_everywhere((kinds != NodeKind.PADDING) | (read == domain.pad_id), "lacks pad_id")
    _expect_everywhere((kinds != NodeKind.MASK) | (read == domain.mask_id), "lacks mask_id")
    _expect_everywhere(masked | (tokens[second] == source), "changes a visible token")
