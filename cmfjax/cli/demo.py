"""The `demo` command."""

from pathlib import Path
from typing import Annotated

import typer

from cmfjax._io.files import explain_os_errors
from cmfjax.cli.options import ForceFlag, JsonFlag
from cmfjax.cli.output import say
from cmfjax.cli.teaching import MODEL_HELP, teach_and_show

commands = typer.Typer()
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# More than the default, since telling a count from another number is the last thing learned.
_STEPS = 560
# No example names the item that is asked for.
_PROMPTS = ("We are out of garlic presses, get 15 more", "Who wrote Hamlet?")
_REPLY_TOKENS = 48


@commands.command()
def demo(
    out: Annotated[Path, typer.Option(help="The folder for the model and its report.")] = Path(
        "demo"
    ),
    model: Annotated[str, typer.Option(help=MODEL_HELP)] = _MODEL,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Teach a small model to turn a stockroom's messages into tool calls."""
    from cmfjax.data.answers import with_calls
    from cmfjax.data.builtin import ORDERS
    from cmfjax.routing import Lanes
    from cmfjax.teach import TeachConfig

    with explain_os_errors("create", out):
        out.mkdir(parents=True, exist_ok=True)
    config = TeachConfig(
        model=model,
        id="orders",
        examples=ORDERS,
        out=out / "orders.cmf",
        steps=_STEPS,
    )
    teach_and_show(config, force, as_json)
    if as_json:
        return
    for prompt, reply in zip(_PROMPTS, Lanes(config.out).run(_PROMPTS, _REPLY_TOKENS), strict=True):
        say(f'\n$ cmfjax run {config.out} --greedy -n {_REPLY_TOKENS} -p "{prompt}"')
        say(f"[{reply.decision.target}] {with_calls(reply.text, reply.tool_calls)}")
