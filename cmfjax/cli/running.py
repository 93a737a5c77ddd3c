"""The `run` command."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cmfjax._io.files import read_json_object, read_text
from cmfjax.cli.options import (
    DropUnseen,
    Encoding,
    FrameName,
    JsonFlag,
    LookupMode,
    ModelFile,
    Otherwise,
    Packed,
    PromptColumn,
    Rows,
    runs_a_model,
)
from cmfjax.cli.output import note, progress_bars, say, say_json
from cmfjax.data.answers import with_calls
from cmfjax.data.conversations import Request, as_conversation, with_arguments, with_system
from cmfjax.data.messages import parse_tools
from cmfjax.errors import InputError

if TYPE_CHECKING:
    from cmfjax.routing.replies import ReplyStream

commands = typer.Typer()


@commands.command()
@runs_a_model
def run(
    file: ModelFile,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="One prompt.")] = None,
    prompts_jsonl: Annotated[
        Path | None, typer.Option(help="Prompts, or rows of messages.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt for rows with none.")] = None,
    tools: Annotated[
        Path | None, typer.Option(help="A JSON list of OpenAI tools, for rows with none.")
    ] = None,
    thinking: Annotated[
        bool | None, typer.Option(help="Sets enable_thinking.  [default: the template's]")
    ] = None,
    template_args: Annotated[
        str | None, typer.Option(metavar="JSON", help="Variables for the chat template.")
    ] = None,
    json_schema: Annotated[Path | None, typer.Option(help="Replies must follow it.")] = None,
    frame: FrameName = None,
    drop_unseen: DropUnseen = False,
    otherwise: Otherwise = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            "--max-tokens", "-n", min=1, help="[default: 128; 1024 under a learned schema]"
        ),
    ] = None,
    greedy: Annotated[
        bool, typer.Option("--greedy", help="Always take the likeliest token.")
    ] = False,
    route: Annotated[
        str, typer.Option("--route", "--skill", help="auto, backbone or a skill.")
    ] = "auto",
    temperature: Annotated[
        float | None, typer.Option(help="[default: the model's, or 0.7]")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(help="0 for no limit.  [default: the model's]")
    ] = None,
    top_p: Annotated[float | None, typer.Option(help="[default: the model's, or 1]")] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(help="[default: the model's, when sampling]")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0,
    rows: Rows = None,
    task: Annotated[
        str | None, typer.Option("--task", "-t", help="A mask of the file, or none.")
    ] = None,
    packed: Packed = False,
    lookup_mode: LookupMode = None,
    prompt_column: PromptColumn = None,
    encoding: Encoding = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer prompts, each on the lane that the router picks.

    Unless a flag says how to decode, a skill answers greedily, as it was gated, and the backbone
    samples.

    Text goes to standard output, and the route and any thinking to standard error. With --json,
    each reply has its text, thinking, tool_calls, finish_reason, token counts and route. A row's
    own system prompt, tools and template arguments win over the flags, and a skill keeps the
    template arguments that it learned.

    The frame `template` is the model's own; `cmf-im-v1` is ChatML with no default system prompt;
    `raw` is BOS, the text and a newline; and `classic` is the second if the vocabulary has its
    markers, else the first with no date or arguments, else the third.
    """
    if (prompt is None) == (prompts_jsonl is None):
        raise InputError("give either -p TEXT or --prompts-jsonl FILE")
    import jax

    from cmfjax.data import Columns, read_prompts
    from cmfjax.engine import ONE_USER_ROWS
    from cmfjax.gates.table import other_path_warnings
    from cmfjax.routing import Lanes

    asked = {"temperature": 0.0 if greedy else temperature, "top_k": top_k, "top_p": top_p}
    asked["repetition_penalty"] = repetition_penalty
    sampling = {name: value for name, value in asked.items() if value is not None}
    key = jax.random.key(seed)
    listed = (
        read_prompts(prompts_jsonl, Columns(prompt_column, encoding=encoding))
        if prompts_jsonl
        else []
    )
    requests = [row.request for row in listed] if prompt is None else [prompt]
    requests = _with_flags(requests, system, tools, thinking, template_args, encoding)
    lanes = Lanes(
        file,
        lookup_mode=lookup_mode,
        task=task,
        packed=packed,
        frame=frame,
        drop_unseen=drop_unseen,
        otherwise=otherwise,
    )
    for warning in other_path_warnings(lanes, rows if prompt is None else rows or ONE_USER_ROWS):
        note(f"warning: {warning}")
    schema = read_json_object(json_schema) if json_schema else None
    how: dict = {"route": route, "sampling": sampling, "key": key, "schema": schema}
    if prompt is not None:
        decision, stream = lanes.stream(requests[0], max_tokens, rows=rows or ONE_USER_ROWS, **how)
        note(f"[{decision.target}] {decision.reason}")
        if not as_json:
            _show(stream)
            return
        replies = [stream.reply()]
    else:
        with progress_bars() as progress:
            replies = lanes.run(requests, max_tokens, rows=rows, progress=progress, **how)
    if as_json:
        say_json([reply.to_json() for reply in replies])
        return
    for reply in replies:
        say(f"[{reply.decision.target}] {with_calls(reply.text, reply.tool_calls)}")


def _with_flags(
    requests: Sequence[Request],
    system: str | None,
    tools: Path | None,
    thinking: bool | None,
    template_args: str | None,
    encoding: str | None,
) -> list[Request]:
    """A row's own settings win over the flags."""
    try:
        arguments = json.loads(template_args or "{}")
    except ValueError as error:
        raise InputError(f"--template-args is not valid JSON: {error}") from None
    offered = parse_tools(read_text(tools, encoding)) if tools else ()

    def completed(request: Request) -> Request:
        whole = as_conversation(with_system(request, system))
        request = replace(whole, tools=whole.tools or offered)
        request = with_arguments(
            request, None if thinking is None else {"enable_thinking": thinking}
        )
        return with_arguments(request, arguments)

    return [*map(completed, requests)]


def _show(stream: "ReplyStream") -> None:
    """The answer goes to standard output, and the thinking to standard error."""
    thinking = False
    for kind, text in stream.pieces:
        if thinking and kind == "text":
            note("")
        thinking = kind == "thinking"
        (note if thinking else say)(text, end="")
    reply = stream.reply()
    say(with_calls(reply.text, reply.tool_calls).removeprefix(reply.text))
    if thinking and reply.finish_reason == "length":
        note("note: the reply ended while thinking; raise -n, or pass --no-thinking")


@commands.command()
@runs_a_model
def ppl(
    model: ModelFile,
    file: Annotated[Path, typer.Option("--file", "-f", help="The text to score.")],
    tokens: Annotated[int, typer.Option(min=2, help="How much of its beginning.")] = 1024,
    windows: Annotated[int | None, typer.Option(min=1, help="Score evenly spaced windows.")] = None,
    window_len: Annotated[int, typer.Option(min=2)] = 512,
    skill: Annotated[str | None, typer.Option(help="Score under this skill.")] = None,
    task: Annotated[str, typer.Option(help="Score under this mask.")] = "none",
    encoding: Encoding = None,
    packed: Packed = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure perplexity on a text file."""
    from cmfjax.engine.scoring import perplexity
    from cmfjax.model import load

    text, loaded = read_text(file, encoding), load(model, skill, task=task, packed=packed)
    result = perplexity(loaded, text, window_len if windows else tokens, windows)
    if as_json:
        say_json(result)
    else:
        say(f"PPL = {result['ppl']:.3f} over {result['tokens']} tokens")
