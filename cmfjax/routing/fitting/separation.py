"""Writing a quadratic classifier as descriptors, so that the file format and decision stay.

With r = φ - centre, a descriptor's error is (r - δ)ᵀA(r - δ), where A = I - BᵀB for its basis B and
δ is its mean's offset from the centre. Readers use B as it is stored, so its rows need not have
unit length. The error is therefore ‖r‖², which all classes share, minus a quadratic in r that is
ours to choose: B holds the strongest directions of the class's quadratic term, δ gives the linear
term, and one more row of B sets the constant. A stays positive, so no error is ever negative.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from cmfjax.routing.descriptors import Descriptor
from cmfjax.routing.fitting.classifier import Machine, Whitening

_LARGEST_EIGENVALUE = 0.9
# Every mean is moved at least this far along one direction, which shifts all errors alike. A basis
# row along it then adds a constant to its class's error, and next to nothing that depends on φ.
_LEVER = 0.3


@dataclass(frozen=True)
class Separation:
    """Class c scores ‖axes[c] r‖² + weights[c]·r + biases[c]."""

    centre: np.ndarray
    axes: np.ndarray
    weights: np.ndarray
    biases: np.ndarray
    quiet: np.ndarray
    """A unit vector along which φ varies little."""
    axis_means: np.ndarray
    """What each axis adds to its class's score, on average."""

    @classmethod
    def of(
        cls, machines: Sequence[Machine], inputs: np.ndarray, whitening: Whitening, rank: int
    ) -> "Separation":
        """What descriptors of `rank` can hold of `machines`, which were trained on `inputs`."""
        classes, moments = len(machines), inputs.T @ inputs / len(inputs)
        shared = sum(machine.form(inputs)[0] for machine in machines) / classes
        axes, weights, biases, axis_means = [], [], [], []
        for machine in machines:
            quadratic, linear, bias = machine.form(inputs)
            values, vectors = linalg.eigh(quadratic - shared, driver="evd")
            # Only directions that raise the score fit in a basis. Those that lower it raise the
            # other classes' scores, whose bases make up for them with this factor.
            lengths = np.sqrt(np.maximum(values, 0) * classes / (classes - 1))
            kept = (vectors * lengths[None]).T[::-1][: rank - 1]
            axes.append(kept @ whitening.matrix.T)
            weights.append(whitening.matrix @ linear)
            axis_means.append(((kept @ moments) * kept).sum(1))
            biases.append(bias + (quadratic * moments).sum() - axis_means[-1].sum())
        quiet = whitening.matrix[:, 0] / np.linalg.norm(whitening.matrix[:, 0])
        arrays = (whitening.centre, axes, weights, biases, quiet, axis_means)
        return cls(*(np.array(values, np.float64) for values in arrays))

    def at_rank(self, rank: int) -> "Separation":
        """With the weaker axes replaced by their averages."""
        kept, dropped = np.split(self.axis_means, [rank - 1], axis=1)
        axes, biases = self.axes[:, : rank - 1], self.biases + dropped.sum(1)
        return replace(self, axes=axes, biases=biases, axis_means=kept)

    def scores(self, phi: np.ndarray) -> np.ndarray:
        """`[N, classes]`."""
        centred = phi - self.centre
        curved = np.stack([np.square(centred @ axes.T).sum(1) for axes in self.axes], 1)
        return curved + centred @ self.weights.T + self.biases[None]

    @property
    def largest_scale(self) -> float:
        """The most error that one unit of score can be worth."""
        strongest = max(np.linalg.eigvalsh(a @ a.T).max(initial=0) for a in self.axes)
        return _LARGEST_EIGENVALUE / max(strongest, np.linalg.norm(self.weights, axis=1).max(), 1)

    def descriptors(self, scale: float, handicaps: np.ndarray | float = 0.0) -> list[Descriptor]:
        """Descriptors whose errors differ by `scale` times the scores, with the sign reversed.

        `handicaps` are added to the classes' errors. Values are rounded as a file stores them.
        """
        bases, slopes = np.sqrt(scale) * self.axes, scale * self.weights / 2
        # How each mean moves for a unit of slope along `quiet`, and how far along `quiet` that is.
        movement = np.array([_solve(basis, self.quiet) for basis in bases])
        along_quiet = movement @ self.quiet
        worst_backward = max(-((movement * slopes).sum(1) / along_quiet).min(), 0)
        slopes = slopes + (_LEVER + worst_backward) * self.quiet[None]
        offsets = np.array([_solve(b, slope) for b, slope in zip(bases, slopes, strict=True)])
        surplus = (offsets * slopes).sum(1) + scale * self.biases - handicaps
        descriptors = []
        for row, missing in enumerate(surplus.max() - surplus):
            # By Sherman and Morrison's formula, a row of this squared length adds `missing`.
            squared = missing / ((self.quiet @ offsets[row]) ** 2 + missing * along_quiet[row])
            basis = np.vstack([bases[row], np.sqrt(squared) * self.quiet])
            mean = self.centre + _solve(basis, slopes[row])
            descriptors.append(Descriptor(_as_stored(mean), _as_stored(basis)))
        return descriptors


def _solve(basis: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """(I - BᵀB)⁻¹ times `vector`."""
    return vector + basis.T @ np.linalg.solve(np.eye(len(basis)) - basis @ basis.T, basis @ vector)


def _as_stored(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float16).astype(np.float32)
