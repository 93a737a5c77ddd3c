"""The `run` command."""

from pathlib import Path
from typing import Annotated

import typer

from cmfjax.cli.options import JsonFlag, LookupMode, ModelFile, PromptColumn
from cmfjax.cli.output import note, progress_bars, say, say_json
from cmfjax.cli.runtime import configure_jax
from cmfjax.errors import InputError
from cmfjax.files import read_text

commands = typer.Typer()
Packed = Annotated[
    bool, typer.Option("--packed", help="Keep 8-bit and 4-bit weights packed in memory.")
]


@commands.command()
def run(
    file: ModelFile,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="One prompt.")] = None,
    prompts_jsonl: Annotated[
        Path | None, typer.Option(help="Prompts, or rows of messages.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt for rows with none.")] = None,
    max_tokens: Annotated[int, typer.Option("--max-tokens", "-n", min=1)] = 128,
    greedy: Annotated[
        bool, typer.Option("--greedy", help="Always take the likeliest token.")
    ] = False,
    route: Annotated[
        str, typer.Option("--route", "--skill", help="auto, backbone or a skill.")
    ] = "auto",
    temperature: Annotated[float | None, typer.Option(help="[default: 0.7]")] = None,
    top_k: Annotated[int | None, typer.Option(help="0 for no limit.  [default: 40]")] = None,
    top_p: Annotated[float | None, typer.Option(help="[default: 0.9]")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0,
    task: Annotated[
        str | None, typer.Option("--task", "-t", help="A mask of the file, or none.")
    ] = None,
    packed: Packed = False,
    lookup_mode: LookupMode = None,
    prompt_column: PromptColumn = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer prompts, each on the lane that the router picks.

    Unless a flag says how to decode, a skill answers greedily, as it was gated, and the backbone
    samples.
    """
    if (prompt is None) == (prompts_jsonl is None):
        raise InputError("give either -p TEXT or --prompts-jsonl FILE")
    configure_jax()
    import jax

    from cmfjax.data import Columns, read_prompts
    from cmfjax.data.conversations import with_system
    from cmfjax.model import Sampling
    from cmfjax.routing import Lanes, Reply

    asked = {"temperature": 0.0 if greedy else temperature, "top_k": top_k, "top_p": top_p}
    given: dict = {name: value for name, value in asked.items() if value is not None}
    sampling, key = Sampling(**given) if given else None, jax.random.key(seed)
    rows = read_prompts(prompts_jsonl, Columns(prompt_column)) if prompts_jsonl else []
    texts = [with_system(row.request, system) for row in rows]
    lanes = Lanes(file, lookup_mode=lookup_mode, task=task, packed=packed)
    if prompt is not None:
        decision, pieces = lanes.stream(
            with_system(prompt, system), max_tokens, route=route, sampling=sampling, key=key
        )
        note(f"[{decision.target}] {decision.reason}")
        if not as_json:
            for piece in pieces:
                say(piece, end="")
            say("")
            return
        replies = [Reply("".join(pieces), decision)]
    else:
        with progress_bars() as progress:
            replies = lanes.run(
                texts, max_tokens, route=route, sampling=sampling, key=key, progress=progress
            )
    if as_json:
        say_json([{"text": reply.text} | reply.decision.to_json() for reply in replies])
        return
    for reply in replies:
        say(f"[{reply.decision.target}] {reply.text}")


@commands.command()
def ppl(
    model: ModelFile,
    file: Annotated[Path, typer.Option("--file", "-f", help="The text to score.")],
    tokens: Annotated[int, typer.Option(min=2, help="How much of its beginning.")] = 1024,
    windows: Annotated[int | None, typer.Option(min=1, help="Score evenly spaced windows.")] = None,
    window_len: Annotated[int, typer.Option(min=2)] = 512,
    skill: Annotated[str | None, typer.Option(help="Score under this skill.")] = None,
    task: Annotated[str, typer.Option(help="Score under this mask.")] = "none",
    packed: Packed = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure perplexity on a text file."""
    configure_jax()
    from cmfjax.model import load
    from cmfjax.model.inspect.scoring import perplexity

    text, loaded = read_text(file), load(model, skill, task=task, packed=packed)
    result = perplexity(loaded, text, window_len if windows else tokens, windows)
    if as_json:
        say_json(result)
    else:
        say(f"PPL = {result['ppl']:.3f} over {result['tokens']} tokens")
