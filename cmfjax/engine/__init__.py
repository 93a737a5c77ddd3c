"""Requests in, tokens out. Whatever generates, routes, gates or scores runs the model here.

    requests -> scheduler -> a plan -> step -> programs -> tokens, and back to the scheduler

`scheduler` and `pages` are pure Python, and `programs` pure JAX. `core` joins them. No request
changes a shape, so a reply has the same bits alone and under any load.
"""

from cmfjax.engine.core import Engine as Engine
from cmfjax.engine.requests import Failure as Failure
from cmfjax.engine.requests import Request as Request
from cmfjax.engine.requests import Token as Token
from cmfjax.engine.shapes import ONE_USER_ROWS as ONE_USER_ROWS
from cmfjax.engine.shapes import Shapes as Shapes
