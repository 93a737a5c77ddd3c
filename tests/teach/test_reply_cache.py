from dataclasses import replace
from types import SimpleNamespace

import pytest

from cmfjax import cmf
from cmfjax.gates.fingerprint import backbone_digest
from cmfjax.model import generate, load
from cmfjax.teach import reply_cache

PROMPTS = [[5, 6, 7], [8, 9], [10, 11, 12]]


@pytest.fixture
def asked(monkeypatch):
    """The prompts that were really run."""

    def counted(model, prompts, *rest, **named):
        run.extend(prompts)
        return generate(model, prompts, *rest, **named)

    run = []
    monkeypatch.setattr(reply_cache, "generate", counted)
    return run


def test_each_reply_is_generated_once(genome, tmp_path, asked):
    model, cache = load(genome), reply_cache.ReplyCache(tmp_path, "trunk")
    cache.generate(model, PROMPTS[1:2], 6)
    assert cache.generate(model, PROMPTS, 6) == generate(model, PROMPTS, 6)
    assert cache.generate(model, PROMPTS, 6) == generate(model, PROMPTS, 6)
    assert asked == [PROMPTS[1], PROMPTS[0], PROMPTS[2]]


def test_another_length_stop_or_backbone_gets_its_own_reply(genome, tmp_path, asked):
    model, cache = load(genome), reply_cache.ReplyCache(tmp_path, "trunk")
    [whole] = cache.generate(model, PROMPTS[:1], 6)
    assert cache.generate(model, PROMPTS[:1], 3) == [whole[:3]] != [whole]
    stopping = replace(model, frame=SimpleNamespace(stop_ids=(whole[0],)))
    assert cache.generate(stopping, PROMPTS[:1], 6) == [whole[:1]]
    reply_cache.ReplyCache(tmp_path, "another").generate(model, PROMPTS[:1], 6)
    assert len(asked) == 4


def test_a_skill_leaves_the_backbones_digest(genome, taught):
    assert backbone_digest(cmf.open(taught.path)) == backbone_digest(cmf.open(genome))
