"""Which encoder a file gets."""

import re
from collections.abc import Sequence

from cmfjax import cmf
from cmfjax._io.files import StrPath
from cmfjax.errors import InputError
from cmfjax.model.encoder.checkpoint import open_encoder
from cmfjax.model.encoder.reading import parse_tokenizer
from cmfjax.model.encoder.stored import StoredEncoder

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# English has 0.8 of its words in that vocabulary even among names and code, and others under 0.5.
_LEAST_KNOWN = 0.7


def encoder_for(
    file: cmf.CmfFile | None, source: StrPath | None, prompts: Sequence[str] = ()
) -> StoredEncoder:
    """The one that `file` holds, which `source` must then be. Else that, or one for `prompts`."""
    if file is None or "encoder" not in file.header:
        return open_encoder(source) if source else _for_language(prompts)
    held = StoredEncoder.of(file)
    if source and source != held.settings["name"] and open_encoder(source).digest != held.digest:
        raise InputError(
            f"{file.path} holds the encoder {held.settings['name']}, which its skills rely on, and "
            "a file has only one; leave --encoder out, or start from the base model"
        )
    return held


def _for_language(prompts: Sequence[str]) -> StoredEncoder:
    """To an English encoder, another language is all one topic, so its skill would take it all."""
    english = open_encoder(ENGLISH)
    vocabulary = parse_tokenizer(english.tokenizer).get_vocab()
    words = [word for text in prompts for word in re.findall(r"[^\W\d_]{3,}", text.lower())]
    known = sum(word in vocabulary for word in words)
    return english if known >= _LEAST_KNOWN * len(words) else open_encoder(MULTILINGUAL)
