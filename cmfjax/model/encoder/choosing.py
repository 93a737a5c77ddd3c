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
# By these, under a tenth of English prompts look foreign, and over two thirds of any others.
_LEAST_KNOWN, _MOST_FOREIGN = 0.6, 0.25
# Code and logs come later in a message.
_OPENING = 200
_WORD = re.compile(r"(?:[a-z]|[^\x00-\x7f\s]){3,}")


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
    openings = (_WORD.findall(text[:_OPENING].lower()) for text in prompts)
    foreign = sum(sum(w in vocabulary for w in own) < _LEAST_KNOWN * len(own) for own in openings)
    return english if foreign <= _MOST_FOREIGN * len(prompts) else open_encoder(MULTILINGUAL)
