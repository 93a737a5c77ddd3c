"""Each kernel's work as a PyTorch user would write it, in eager mode."""

import jax
import numpy as np

try:
    import torch
    from torch.nn import functional
except ImportError:
    torch = None


def available():
    """`[torch]`, if it is installed and can use the device that JAX does."""
    usable = torch is not None and (jax.default_backend() == "cpu" or torch.cuda.is_available())
    return [torch] if usable else []


def compare_logits(old, new):
    old, new = old.float(), new.float()
    tops = [torch.where(x.isfinite().all(-1), x.argmax(-1), -1) for x in (old, new)]
    sums = [x.logsumexp(-1) for x in (old, new)]
    return *tops, *sums, (new - old - (sums[1] - sums[0])[:, None]).abs().amax(-1)


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits.float(), labels.long(), reduction="none")


def kl_divergence(target, logits):
    own, theirs = (x.log_softmax(-1, dtype=torch.float32) for x in (logits, target))
    return functional.kl_div(own, theirs, reduction="none", log_target=True).sum(-1)


def expected_q(value, advantage, atoms):
    return (value[:, None] + advantage - advantage.mean(1, keepdim=True)).softmax(-1) @ atoms


def quantiles(value, advantage, atoms, levels):
    cdf = (value[:, None] + advantage - advantage.mean(1, keepdim=True)).softmax(-1).cumsum(-1)
    index = torch.searchsorted(cdf, levels.expand(*cdf.shape[:2], -1).contiguous())
    return atoms[index.clamp(max=len(atoms) - 1)]


def thompson_scores(value, advantage, atoms, noise, t):
    logits = value[:, None] + advantage - advantage.mean(1, keepdim=True)
    return torch.lerp(logits.softmax(-1) @ atoms, atoms[(logits + noise).argmax(-1)], t[:, None])


def advantage_moments(advantage):
    centered = advantage - advantage.mean(1, keepdim=True)
    return advantage.mean((1, 2)), centered.square().mean((1, 2)), centered.mean(-1)


def project(targets, probs, atoms):
    targets = targets.clamp(atoms[0], atoms[-1])
    upper = torch.searchsorted(atoms, targets).clamp(1, len(atoms) - 1)
    raised = probs * (targets - atoms[upper - 1]) / (atoms[upper] - atoms[upper - 1])
    sums = probs.new_zeros(len(probs), len(atoms)).scatter_add(1, upper, raised)
    return sums.scatter_add(1, upper - 1, probs - raised)


def reconstruction_errors(points, means, bases):
    offsets = points[:, None] - means
    return offsets.square().sum(-1) - torch.einsum("bch,crh->bcr", offsets, bases).square().sum(-1)


def int8_product(values, scales, x):
    return x @ values.float().T * scales


def int4_product(nibbles, scales, x):
    codes = torch.stack([nibbles & 15, nibbles >> 4], -1).flatten(-2).float() - 8
    return x @ (codes * scales[..., None]).flatten(1).T


def bf16_attention(q, k, v, mask):
    return functional.scaled_dot_product_attention(q, k, v, mask[:, None], enable_gqa=True).float()


def paged_attention(q, keys, values, positions, owners, _, pages, starts, block_owners):
    k, v = (x[pages.long()].movedim(3, 1).flatten(2, 4) for x in (keys.mT, values))
    block = k.shape[2] // pages.shape[1]
    at = (starts[..., None] + torch.arange(block, device=q.device)).flatten(1)[:, None]
    owned = owners[..., None] == block_owners.repeat_interleave(block, 1)[:, None]
    mask = owned & (at <= positions[..., None])
    return bf16_attention(q.transpose(1, 2).to(k.dtype), k, v, mask).transpose(1, 2)


def tensors(case):
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"

    def tensor(x):
        if x.dtype.name == "bfloat16":
            return torch.tensor(x.view(np.int16), device=device).view(torch.bfloat16)
        return torch.tensor(x, device=device)

    return [tensor(x).requires_grad_(i in case.differentiated) for i, x in enumerate(case.operands)]


def evaluate(case, operands):
    """The same list of results and gradients as `case.function` gives."""
    result = globals()[case.kernel](*operands)
    if not case.differentiated:
        return list(result) if isinstance(result, tuple) else [result]
    weights = 1.0 + torch.arange(result.numel(), device=result.device).view(result.shape) % 3
    varied = [operands[index] for index in case.differentiated]
    return [result.detach(), *torch.autograd.grad(result, varied, weights)]


def runner(case, count, calls):
    copies = [tensors(case) for _ in range(count)]

    def run():
        for operands in copies * calls:
            evaluate(case, operands)
        if copies[0][0].is_cuda:
            torch.cuda.synchronize()

    return run
