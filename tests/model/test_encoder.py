"""The sentence encoder against a float64 reference and transformers, and as a file stores it."""

import shutil

import jax
import numpy as np
import pytest
from scipy import special
from tokenizers import Tokenizer

from cmfjax import cmf, gates
from cmfjax.data import builtin
from cmfjax.errors import FormatError, InputError, UnsupportedError
from cmfjax.model.encoder import choosing
from cmfjax.model.encoder.checkpoint import open_encoder
from cmfjax.model.encoder.choosing import encoder_for
from cmfjax.model.encoder.network import embed, meaning
from cmfjax.model.encoder.reading import Reader, padded
from cmfjax.model.encoder.stored import StoredEncoder
from tests.support import peers, tiny, tiny_encoder

SHORT = ["Who wrote Hamlet?", tiny.parcel(3), "What is the best way to learn to cook rice at home?"]
LONG = " ".join(map(tiny.parcel, range(9)))


@pytest.fixture(scope="module")
def reader(encoder):
    return Reader.of(open_encoder(encoder))


def unit(vector):
    return vector / np.linalg.norm(vector, axis=-1, keepdims=True)


def joined(halves):
    return unit(np.array(halves)).reshape(len(halves), -1) / 2**0.5


def in_float64(ids):
    tensors = {name: x.astype(float) for name, x in tiny_encoder.random_tensors().items()}

    def dense(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return x * tensors[f"{name}.LayerNorm.weight"] + tensors[f"{name}.LayerNorm.bias"]

    tables = (
        tensors[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
    )
    words, positions, types = tables
    x = first = norm(words[[0, *ids, 2]] + positions[: len(ids) + 2] + types[0], "embeddings")
    for at in (f"encoder.layer.{n}" for n in range(tiny_encoder.LAYERS)):
        parts = (dense(x, f"{at}.attention.self.{name}") for name in ("query", "key", "value"))
        heads = zip(*(np.split(part, tiny_encoder.HEADS, 1) for part in parts), strict=True)
        mixed = np.hstack(
            [special.softmax(q @ k.T / q.shape[1] ** 0.5, 1) @ v for q, k, v in heads]
        )
        x = norm(x + dense(mixed, f"{at}.attention.output.dense"), f"{at}.attention.output")
        wide = dense(x, f"{at}.intermediate.dense")
        x = norm(x + dense(wide * special.ndtr(wide), f"{at}.output.dense"), f"{at}.output")
    return unit(np.stack([x.mean(0), first.mean(0)]))


def test_short_texts_and_every_window_of_a_long_one(reader):
    wanted = [in_float64(reader.encode(text)) for text in SHORT]
    ids, room = reader.encode(LONG), tiny_encoder.WINDOW - 2
    windows = [ids[start : start + room] for start in range(0, len(ids), room)]
    assert len(windows) == 3
    wanted = joined([*wanted, sum(len(w) / (1 + n) * in_float64(w) for n, w in enumerate(windows))])
    texts = [*SHORT, LONG, " "]
    np.testing.assert_allclose(reader.read(texts), [*wanted, 0 * wanted[0]], atol=2e-6)
    with jax.numpy_dtype_promotion("strict"):
        pure = jax.jit(embed)(reader.encoder, *padded([*map(reader.encode, texts)], 5, 100))
    np.testing.assert_allclose(pure, reader.read(texts), atol=2e-6)


@pytest.mark.parametrize("bulk", [False, True])
def test_no_bit_depends_on_the_other_texts(encoder, bulk):
    reader, texts = Reader.of(open_encoder(encoder), bulk=bulk), [*SHORT, LONG] * 9
    alone = np.concatenate([reader.read([text]) for text in texts[:4]])
    np.testing.assert_array_equal(reader.read(texts), np.tile(alone, (9, 1)))


def test_a_users_marker_is_text(reader):
    assert {0, 1, 2}.isdisjoint(reader.encode("a [SEP] b [CLS] [PAD]"))


def test_a_file_holds_it_once_and_exactly(encoder, reader, genome, genome_copy, tmp_path):
    open_encoder(encoder).append_to(genome_copy)
    file = cmf.open(genome_copy)
    assert gates.genome_verify(genome, genome_copy)["pass"] and not cmf.verify(file)
    np.testing.assert_array_equal(Reader.of(StoredEncoder.of(file)).read(SHORT), reader.read(SHORT))
    renamed = shutil.copytree(encoder, tmp_path / "renamed")
    assert encoder_for(file, renamed).settings["name"] == encoder.name
    with pytest.raises(InputError, match="a file has only one"):
        encoder_for(file, tiny_encoder.write(tmp_path / "other", seed=1))
    with pytest.raises(InputError, match="already holds"):
        open_encoder(encoder).append_to(genome_copy)
    with pytest.raises(InputError, match="cannot change encoder"):
        cmf.update_header(genome_copy, lambda header: header["encoder"].update(pool="first"))


@pytest.mark.parametrize(
    ("change", "error"),
    [({"version": 2}, UnsupportedError), ({"layers": 3}, FormatError), ({"heads": 5}, FormatError)],
)
def test_settings_that_do_not_fit_are_refused(encoder, genome_copy, change, error):
    stored = open_encoder(encoder)
    with pytest.raises(error):
        StoredEncoder(stored.settings | change, stored.tokenizer, stored.tensors).append_to(
            genome_copy
        )


@pytest.mark.parametrize(
    ("config", "modules", "cause"),
    [
        ({"model_type": "llama"}, None, "an encoder must be bert"),
        ({"hidden_act": "relu"}, None, "hidden_act is 'relu'"),
        ({"num_hidden_layers": 3}, None, "it lacks 'encoder.layer.2"),
        (None, ("max_tokens",), "pools by"),
        (None, ("mean_tokens", [("2_Dense", "Dense")]), "has a Dense module"),
    ],
)
def test_what_would_run_wrongly_is_refused(tmp_path, config, modules, cause):
    folder = tiny_encoder.write(tmp_path / "encoder", config=config)
    if modules:
        tiny_encoder.set_modules(folder, *modules)
    with pytest.raises((InputError, UnsupportedError), match=cause):
        open_encoder(folder)


def by_transformers(model, rows, first=False):
    import torch

    with torch.inference_mode():
        runs = [model(torch.tensor([ids]), output_hidden_states=True) for ids in rows]
    ends = [(run.last_hidden_state[0].numpy(), run.hidden_states[0][0].numpy()) for run in runs]
    return joined([[last[0] if first else last.mean(0), given.mean(0)] for last, given in ends])


@pytest.mark.transformers
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "mpnet", "distilbert"])
def test_each_family_equals_transformers(family, tmp_path):
    import torch
    import transformers

    sizes = {k: v for k, v in tiny_encoder.CONFIG.items() if k != "model_type"}
    sizes |= {"max_position_embeddings": 200, "pad_token_id": 1, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    # With a task's head, so that its tensors' names have a prefix.
    whole = transformers.AutoModelForMaskedLM.from_config(config).eval()
    for values in whole.parameters():
        values.data += 0.05 * torch.randn_like(values)
    whole.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text(tiny_encoder.tokenizer_json())
    tiny_encoder.set_modules(tmp_path, "cls_token" if family == "roberta" else "mean_tokens")
    tokenizer, texts = (
        Tokenizer.from_file(str(tmp_path / "tokenizer.json")),
        [*SHORT, f"{LONG} {LONG}"],
    )
    tokenizer.no_truncation()
    rows = [tokenizer.encode(text).ids for text in texts]
    wanted = by_transformers(whole.base_model, rows, first=family == "roberta")
    np.testing.assert_allclose(Reader.of(open_encoder(tmp_path)).read(texts), wanted, atol=1e-5)


@pytest.mark.transformers
@pytest.mark.hub
@pytest.mark.parametrize("name", [peers.MINILM, peers.MULTILINGUAL])
def test_the_published_encoders_equal_transformers(name):
    import transformers

    texts = [
        "My card STILL hasn't arrived!",
        "Meine Karte ist nicht da.",
        "我的卡还没到 🙂",
        LONG[:120],
    ]
    rows = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    wanted = by_transformers(transformers.AutoModel.from_pretrained(name), rows)
    found = Reader.of(open_encoder(name)).read(texts)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert (np.dot(*meaning(found[:2])) > 0.6) == (name == peers.MULTILINGUAL)


@pytest.mark.transformers
@pytest.mark.hub
def test_the_default_follows_the_language_of_the_examples(monkeypatch):
    monkeypatch.setattr(choosing, "ENGLISH", peers.MINILM)
    monkeypatch.setattr(choosing, "MULTILINGUAL", peers.MULTILINGUAL)

    def chosen(keep, ending=""):
        prompts = [row.prompt + ending for row in builtin.general_prompts() if keep(row)]
        return encoder_for(None, None, prompts).settings["name"]

    for topic in ("programming", "travel", "maths"):
        assert chosen(lambda row, topic=topic: (row.lang, row.src) == ("en", topic)) == peers.MINILM
    log = " Steps to reproduce are below." * 7 + " xnnpack_dlopen(libcudnn) ENOENT" * 99
    assert chosen(lambda row: row.lang == "en", log) == peers.MINILM
    for lang in ("de", "fr", "ru", "zh", "th", "hi"):
        assert chosen(lambda row, lang=lang: row.lang == lang) == peers.MULTILINGUAL
