"""The agent's settings, read from a TOML file."""

import difflib
import math
import tomllib
from dataclasses import dataclass, fields

from cmfjax._io.files import read_text
from cmfjax.errors import InputError

_KINDS = {int: "a whole number", float: "a finite number", str: "text", tuple: "a list of lists"}
_MAY_BE_ZERO = ("seed", "protect_weight", "barrier_weight", "epsilon")
_ANY_SIGN = ("lowest_return", "highest_return", "stop_at")


@dataclass(frozen=True)
class Config:
    environment: str = "CartPole-v1"
    """A gymnax id. A continuous action gets a branch for each of its dimensions."""
    levels: int = 3
    """The actions in such a branch, evenly spaced between the dimension's limits."""
    seed: int = 0

    lowest_return: float = 0.0
    highest_return: float = 100.0
    atoms: int = 51
    width: int = 64

    discount: float = 0.99
    n_steps: int = 5
    learning_rate: float = 1e-3
    target_rate: float = 0.02
    batch: int = 64
    barrier_weight: float = 0.0

    environments: int = 16
    replay_steps: int = 4096
    """Steps kept for each of the parallel environments."""
    warm_up_steps: int = 64
    selector: str = "epsilon_greedy"
    """Or `select_actions`, which also explores by Thompson sampling. Evaluations are greedy."""
    epsilon: float = 0.05
    exploration_steps: int = 2000
    """Steps over which epsilon falls from 1 to its setting."""

    rounds: int = 40
    round_steps: int = 1000
    """A step acts once in every environment and makes one update. A round ends in an evaluation."""
    evaluation_episodes: int = 100
    stop_at: float = 1e30
    checkpoint_rounds: int = 10

    protected_states: tuple = ()
    protected_actions: tuple = ()
    """For each protected state, the action of each branch that must stay greedy."""
    protect_margin: float = 1.0
    protect_weight: float = 0.1
    """The weight of a hinge loss that steers updates away from what the guard would refuse."""

    def __post_init__(self):
        for field in fields(self):
            object.__setattr__(self, field.name, _convert(field, getattr(self, field.name)))
        rules = {
            "selector must be epsilon_greedy or select_actions": (
                self.selector in ("epsilon_greedy", "select_actions")
            ),
            "lowest_return must be below highest_return": self.lowest_return < self.highest_return,
            "atoms and levels must be at least 2": min(self.atoms, self.levels) >= 2,
            "discount, epsilon and target_rate must be at most 1": (
                max(self.discount, self.epsilon, self.target_rate) <= 1
            ),
            "n_steps <= warm_up_steps <= replay_steps must hold": (
                self.n_steps <= self.warm_up_steps <= self.replay_steps
            ),
            "protected_states and protected_actions must be equally long": (
                len(self.protected_states) == len(self.protected_actions)
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise InputError(rule)

    @classmethod
    def load(cls, path, **overrides):
        try:
            settings = tomllib.loads(read_text(path))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path} is not valid TOML: {error}") from None
        names = [field.name for field in fields(cls)]
        for name in settings.keys() - names:
            [nearest] = difflib.get_close_matches(name, names, n=1, cutoff=0)
            raise InputError(f"{path}: unknown setting {name!r}; did you mean {nearest!r}?")
        return cls(**settings | {name: x for name, x in overrides.items() if x is not None})


def _is_number(value):
    return type(value) in (int, float) and math.isfinite(value)


def _is_table(value):
    return isinstance(value, list | tuple) and all(
        isinstance(row, list | tuple) and all(map(_is_number, row)) for row in value
    )


def _convert(field, value):
    if field.type is str and isinstance(value, str):
        return value
    if field.type is tuple and _is_table(value):
        return tuple(map(tuple, value))
    if not (_is_number(value) and field.type in (type(value), float)):
        raise InputError(f"{field.name} must be {_KINDS[field.type]}, not {value!r}")
    if field.name not in _ANY_SIGN and (value < 0 or not (value or field.name in _MAY_BE_ZERO)):
        least = "at least" if field.name in _MAY_BE_ZERO else "above"
        raise InputError(f"{field.name} must be {least} 0, not {value}")
    return field.type(value)
