from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for folder in ("benchmarks", "checks", "datasets")
    for path in (ROOT / "tools" / folder).glob("*.py")
)


@pytest.mark.transformers
@pytest.mark.parametrize("name", SCRIPTS)
def test_every_script_behind_a_figure_still_imports(name):
    assert import_module(name).__doc__
