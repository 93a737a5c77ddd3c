from pathlib import Path

import jax
import pytest

from tools.examples import guard_train_state, strict_roster


def test_the_flax_example_refuses_both_bad_batches_and_learns(capsys):
    pytest.importorskip(
        "flax.nnx", reason="this Flax does not support this JAX", exc_type=ImportError
    )
    from tools.examples import guard_flax

    with jax.numpy_rank_promotion("allow"):
        guard_flax.main()
    nan, spike, accuracy = capsys.readouterr().out.splitlines()
    assert nan.startswith("step 10 refused") and "NaN" in nan
    assert spike.startswith("step 20 refused") and "spike" in spike
    assert float(accuracy.split()[1]) > 0.95


def test_the_strict_example_goes_from_rows_to_an_accepted_update(genome, capsys):
    strict_roster.main(genome)
    _, first, second, third = (line.split(", ", 2) for line in capsys.readouterr().out.splitlines())
    assert (first[1:], second[1:]) == (["cursor 1", "accepted"], ["cursor 2", "accepted"])
    assert float(second[0].split()[1]) < float(first[0].split()[1])
    assert third[1] == "cursor 2"
    assert third[2].startswith("refused")


def lines_for_the_guard(example):
    lines = Path(example.__file__).read_text().splitlines()
    return [line for line in lines if line.endswith("# guard")]


def test_three_lines_undo_a_bad_step_of_a_regression_in_a_train_state(capsys):
    guard_train_state.main()
    unguarded, guarded, why = capsys.readouterr().out.splitlines()
    assert float(guarded.split()[-1]) < 0.1 < 0.5 < float(unguarded.split()[-1])
    assert "'held_out' was" in why
    assert len(lines_for_the_guard(guard_train_state)) == 3


def test_three_lines_guard_an_nnx_optimizer(capsys):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    from tools.examples import guard_nnx_optimizer

    with jax.numpy_rank_promotion("allow"):
        guard_nnx_optimizer.main()
    refusals, accuracy = capsys.readouterr().out.splitlines()
    assert refusals == "refusals 2"
    assert float(accuracy.split()[1]) > 0.95
    assert len(lines_for_the_guard(guard_nnx_optimizer)) == 3
