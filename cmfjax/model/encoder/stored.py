"""An encoder as a file stores it, and loading it from there."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax import cmf
from cmfjax._io.files import Json, StrPath, sha256_json
from cmfjax.cmf import dtypes
from cmfjax.cmf.append import append_encoder
from cmfjax.cmf.encoder import MATRICES, PREFIX, TOKENIZER, tensor_shapes
from cmfjax.model.encoder.network import Block, Encoder, Norm
from cmfjax.model.linear.dense import Dense
from cmfjax.model.settings import BF16

_DTYPE_NAMES = {dtype: name for name, dtype in dtypes.FLOATS.items()}


@dataclass(frozen=True, eq=False)
class StoredEncoder:
    settings: Json
    tokenizer: bytes
    tensors: Mapping[str, Callable[[], np.ndarray]]

    @classmethod
    def of(cls, file: cmf.CmfFile) -> "StoredEncoder":
        def read(name: str) -> np.ndarray:
            entry = file.tensors[PREFIX + name]
            return file.raw(entry.name).view(dtypes.FLOATS[entry.dtype]).reshape(entry.shape)

        settings = file.header["encoder"]
        tensors = {name: partial(read, name) for name in tensor_shapes(settings)}
        return cls(settings, file.raw(TOKENIZER).tobytes(), tensors)

    @cached_property
    def digest(self) -> str:
        """Of all that it computes with, whatever it is called."""
        settings = {k: v for k, v in self.settings.items() if k not in ("name", "revision")}
        parts = [self.tokenizer, *(self.tensors[name]().tobytes() for name in sorted(self.tensors))]
        return sha256_json([settings, [hashlib.sha256(part).hexdigest() for part in parts]])

    def append_to(self, path: StrPath) -> None:
        arrays = {name: read() for name, read in self.tensors.items()}
        tensors = [cmf.Tensor(PREFIX + n, _DTYPE_NAMES[x.dtype], x) for n, x in arrays.items()]
        tokenizer = cmf.Tensor(TOKENIZER, "u8", np.frombuffer(self.tokenizer, np.uint8))
        append_encoder(path, self.settings, [*tensors, tokenizer])

    def load(self, precision: str = "highest") -> Encoder:
        def array(name: str, dtype: type = jnp.float32) -> jax.Array:
            return jax.device_put(self.tensors[name]().astype(dtype))

        def norm(name: str) -> Norm:
            return Norm(array(f"{name}.weight"), array(f"{name}.bias"))

        def block(at: str) -> Block:
            held_as = jnp.bfloat16 if precision == BF16 else jnp.float32
            return Block(
                {n: Dense(array(f"{at}.{n}.weight", held_as), transposed=False) for n in MATRICES},
                {name: array(f"{at}.{name}.bias") for name in MATRICES},
                norm(f"{at}.attention_norm"),
                norm(f"{at}.ffn_norm"),
            )

        settings = self.settings
        return Encoder(
            words=array("words"),
            positions=array("positions"),
            norm=norm("norm"),
            blocks=tuple(block(f"layers.{index}") for index in range(settings["layers"])),
            distances=array("distances") if settings["distances"] else None,
            heads=settings["heads"],
            eps=settings["eps"],
            pool=settings["pool"],
            marks=tuple(settings["marks"]),
            precision=precision,
        )
