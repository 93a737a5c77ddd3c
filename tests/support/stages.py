"""Standing between `teach` and its stages."""

from functools import partial

from cmfjax.teach import pipeline
from cmfjax.teach.stages.plan import plan_stages

TRAINING = ("convert", "preflight", "replies", "train", "fit", "gate", "activate")


def intercept(monkeypatch, **wrappers):
    """Each named stage becomes `wrapper(stage, done)`."""

    def planned(*arguments):
        plan, stages = plan_stages(*arguments)
        return plan, stages | {name: partial(wrappers[name], stages[name]) for name in wrappers}

    monkeypatch.setattr(pipeline, "plan_stages", planned)


def interrupt(*_):
    raise KeyboardInterrupt
