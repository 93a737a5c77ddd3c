import itertools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax.errors import FormatError, InputError
from cmfjax.replay import loop


def start():
    return {"key": jax.random.key(0), "params": {"b": jnp.zeros(3), "w": jnp.arange(4.0)}}


def _step(state, batch):
    key, noise = jax.random.split(state["key"])
    w = state["params"]["w"] + batch * jax.random.normal(noise, (4,))
    return {"key": key, "params": state["params"] | {"w": w}}


step = jax.jit(_step, donate_argnums=0)
BATCHES = [1.0, 2.0, 3.0, 4.0]


@pytest.fixture
def tape():
    return loop.record(step, start(), BATCHES)[1]


def test_a_saved_tape_verifies_from_the_start_and_from_the_middle(tape, tmp_path):
    tape.save(tmp_path / "tape.json")
    tape = loop.Tape.load(tmp_path / "tape.json")
    assert loop.verify(step, start(), BATCHES, tape) == loop.Verdict("verified", 4)
    middle, _ = loop.record(step, start(), BATCHES[:2])
    assert loop.verify(step, middle, BATCHES[2:], tape, start=2).status == "verified"
    assert loop.verify(step, middle, BATCHES[1:], tape, start=1).step == 1


def test_a_changed_batch_names_the_step_and_leaf(tape):
    verdict = loop.verify(step, start(), [1.0, 2.0, 3.001, 4.0], tape)
    assert verdict == loop.Verdict("diverged", 3, ("params.w",))


def test_a_step_that_differs_from_itself_is_inconclusive(tape):
    drift = itertools.count(1)
    verdict = loop.verify(lambda s, b: step(s, b + next(drift) * (b == 2)), start(), BATCHES, tape)
    assert verdict == loop.Verdict("inconclusive", 2, ("params.w",))


def test_digests_see_single_bits_signs_and_order():
    pairs = {
        "bfloat16": (jnp.bfloat16([1.0]), jnp.bfloat16([1.0078125])),
        "bool": (jnp.array([True, False]), jnp.array([False, True])),
        "complex": (jnp.complex64(1j), jnp.complex64(1)),
        "float64": (np.float64(1), np.nextafter(1.0, 2.0)),
        "int": (2**40, 2**41),
        "key": (jax.random.key(0), jax.random.key(1)),
        "order": (jnp.array([1.0, 2.0]), jnp.array([2.0, 1.0])),
        "same": (jnp.array([jnp.nan]), jnp.array([jnp.nan])),
        "zero": (jnp.float32(0.0), jnp.float32(-0.0)),
    }
    before, after = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    verdict = loop.verify(None, after, [], loop.record(None, before, [])[1])
    assert set(verdict.leaves) == pairs.keys() - {"same"}


def test_bad_input_is_never_verified(tape, tmp_path):
    with pytest.raises(InputError, match="end at step 2"):
        loop.verify(step, start(), BATCHES[:2], tape)
    with pytest.raises(InputError, match=r"other leaves than the tape: extra"):
        loop.verify(step, start() | {"extra": 1}, BATCHES, tape)
    path = tmp_path / "tape.json"
    tape.save(path)
    path.write_text(re.sub(r'\w\w"\n \]', '"]', path.read_text()))
    with pytest.raises(FormatError, match="digests of step 4"):
        loop.Tape.load(path)


def test_the_scheduler_does_not_import_jax(request):
    code = "import sys, cmfjax.replay; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=request.config.rootpath).returncode == 0


def test_a_tape_from_inside_scan_is_the_tape_of_the_plain_loop(tape):
    def scanned(state, batch):
        state = _step(state, batch)
        return state, loop.digest(state)

    run = jax.jit(lambda state, batches: jax.lax.scan(scanned, state, batches))
    middle, early = run(start(), jnp.array(BATCHES[:2]))
    late = run(middle, jnp.array([3.0, 4.5]))[1]
    stacked = loop.Tape.of(loop.digest(start()), early, late)
    assert stacked.leaves == tape.leaves
    np.testing.assert_array_equal(stacked.digests[:4], tape.digests[:4])
    assert loop.verify(step, start(), BATCHES, stacked) == loop.Verdict(
        "diverged", 4, ("params.w",)
    )
    with pytest.raises(InputError, match="other leaves"):
        loop.Tape.of(loop.digest({"other": 1}), early)


def test_steps_may_return_metrics_even_when_the_state_is_a_pair():
    def plain(state, batch):
        return state[0] + batch, state[1]

    def logging(state, batch):
        return plain(state, batch), {"loss": batch}

    first, logged = (np.float32(0), np.float32(1)), []
    last, tape = loop.record(logging, first, BATCHES, on_metrics=logged.append)
    assert (last, logged[-1]) == ((10, 1), {"loss": 4.0})
    assert {loop.verify(s, first, BATCHES, tape).status for s in (plain, logging)} == {"verified"}
    assert loop.verify(logging, first, [1.0, 2.0, 0.0, 4.0], tape).step == 3


def test_two_tapes_are_compared_in_one_call(tape):
    def tape_of(batches):
        return loop.record(step, start(), batches)[1]

    other = tape_of([1.0, 2.5, 3.0, 4.0])
    assert tape == tape_of(BATCHES) != other
    assert tape.compare(other) == loop.Verdict("diverged", 2, ("params.w",))
    assert tape.compare(other, ignore=["params.w"]) == loop.Verdict("verified", 4)
    assert str(tape.compare(tape_of(BATCHES[:2]))) == "diverged: only one of the tapes has step 3"


def test_a_python_number_is_its_array_except_on_a_tape_of_version_1(tmp_path):
    numbers = {"step": 3, "rate": 0.1, "done": False}
    assert loop.Tape.of(loop.digest(numbers)) == loop.Tape.of(jax.jit(loop.digest)(numbers))
    wide = loop.Tape.of(loop.digest(jax.tree.map(np.asarray, numbers)))
    loop.Tape(wide.leaves, wide.digests, 1).save(tmp_path / "old.json")
    assert (
        loop.verify(None, numbers, [], loop.Tape.load(tmp_path / "old.json")).status == "verified"
    )
    assert loop.verify(None, numbers, [], wide).leaves == ("rate", "step")


def test_runs_under_vmap_are_not_taken_for_steps():
    def run(w):
        return jax.lax.scan(lambda w, _: (w + 1, loop.digest(w)), w, length=3)[1]

    with pytest.raises(InputError, match="several runs"):
        loop.Tape.of(jax.vmap(loop.digest)(jnp.eye(4)))
    second = jax.tree.map(lambda x: x[1], jax.jit(jax.vmap(run))(jnp.eye(4)))
    assert loop.Tape.of(second) == loop.Tape.of(run(jnp.eye(4)[1]))
