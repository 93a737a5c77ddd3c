"""Tensor traces: record the stages of a forward, and find where two forwards first differ."""

from cmfjax.trace.aprt import read_tensor, write_tensor
from cmfjax.trace.compare import diff
from cmfjax.trace.folder import save
from cmfjax.trace.stages import STAGES
from cmfjax.trace.taps import Capture, capture, tap

__all__ = ["STAGES", "Capture", "capture", "diff", "read_tensor", "save", "tap", "write_tensor"]
