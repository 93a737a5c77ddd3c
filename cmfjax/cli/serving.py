"""The `serve` and `chat` commands."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from cmfjax._io.remote import Remote
from cmfjax.cli.options import DropUnseen, FrameName, ModelFile, Otherwise, Packed, Precision, Rows
from cmfjax.cli.output import note, say
from cmfjax.cli.runtime import configure_jax
from cmfjax.errors import InputError, UnsupportedError

commands = typer.Typer()


@commands.command()
def serve(
    file: ModelFile,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 for any free one.")] = 8000,
    name: Annotated[str | None, typer.Option(help="The model's name. Default: the file's.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="CMFJAX_API_KEY", help="Or CMFJAX_API_KEY.")
    ] = None,
    rows: Rows = None,
    drop_unseen: DropUnseen = False,
    otherwise: Otherwise = None,
    fallback: Annotated[
        str | None, typer.Option(help="An OpenAI-compatible URL, to send what no skill takes.")
    ] = None,
    fallback_model: Annotated[str | None, typer.Option(help="Its model's name.")] = None,
    fallback_timeout: Annotated[
        float, typer.Option(min=0.001, help="Seconds for its reply, or for each chunk of a stream.")
    ] = 60,
    max_requests: Annotated[int, typer.Option(min=1, help="Queued or running.")] = 64,
    max_context: Annotated[int, typer.Option(min=2, help="Tokens of prompt and reply.")] = 4096,
    max_body_bytes: Annotated[int, typer.Option(min=1)] = 1 << 20,
    cache_mib: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="For pages.  [default: 256, or a tenth of a GPU; at least one context]",
        ),
    ] = None,
    log: Annotated[
        Path | None, typer.Option(help="Append each request, reply and feedback.")
    ] = None,
    shadow: Annotated[
        bool,
        typer.Option("--shadow", help="With --log: record what skills in quarantine would take."),
    ] = False,
    frame: FrameName = None,
    packed: Packed = False,
    precision: Precision = None,
) -> None:
    """Serve a file behind the OpenAI API. Needs cmfjax[serve].

    A request may have 1,024 messages, 128 tools, 16 stop strings and 64 levels of nesting, and a
    schema 64 KiB and 256 references. Beyond those or --max-context it gets 400; beyond
    --max-body-bytes, 413; beyond --max-requests, 429; and if its body takes 15 seconds, 408. A
    client that leaves frees its slot. On SIGINT or SIGTERM, running requests get 20 seconds to
    finish.

    The fallback's key is CMFJAX_FALLBACK_KEY. It also gets what is too long or has a parameter that
    cmfjax lacks, but never a pinned request or /v1/classify. One that is down gives 502, and a slow
    one 504. Up to 256 requests wait for it, and none is retried.

    A file with only label skills loads its backbone when a request first needs it. Otherwise each
    lane answers a greeting before the port opens, which compiles its programs. /healthz needs no
    key, and has a warning if the file was gated on another forward path.
    """
    if shadow and not log:
        raise InputError("--shadow needs --log, where it records what it finds")
    if (remote := Remote.of("fallback", fallback, fallback_model)) and otherwise is not None:
        raise InputError("give --fallback or --otherwise, since each takes what no skill does")
    configure_jax()
    try:
        from cmfjax.server.access import is_loopback
        from cmfjax.server.running import ServeConfig, prepared
    except ImportError as error:
        raise UnsupportedError(f"serving needs {error.name}; install cmfjax[serve]") from None

    if not is_loopback(host) and not api_key:
        note(f"warning: anyone who can reach {host} can use this model; set --api-key")
    config = ServeConfig(
        file,
        host,
        port,
        name,
        api_key,
        rows,
        packed,
        drop_unseen,
        max_requests,
        max_context,
        max_body_bytes,
        log,
        shadow,
        frame,
        cache_mib,
        otherwise,
        remote,
        fallback_timeout,
    )
    if remote:
        note(f"What no skill takes is sent to {remote.url}")
    note(f"Loading {file}")
    with prepared(config) as (run, _, bound), suppress(KeyboardInterrupt):
        note(f"Ready at http://{f'[{host}]' if ':' in host else host}:{bound}/v1")
        run()


@commands.command()
def chat(
    file: ModelFile,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    drop_unseen: DropUnseen = False,
    otherwise: Otherwise = None,
    max_tokens: Annotated[int | None, typer.Option("--max-tokens", "-n", min=1)] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0,
    rows: Rows = None,
    frame: FrameName = None,
    packed: Packed = False,
    precision: Precision = None,
) -> None:
    """Talk to a file, and see each turn's route. /reset forgets the turns; Ctrl-D ends."""
    configure_jax()
    import jax

    from cmfjax.data import Conversation
    from cmfjax.engine import ONE_USER_ROWS
    from cmfjax.gates.table import other_path_warnings
    from cmfjax.routing import Lanes

    lanes = Lanes(file, packed=packed, frame=frame, drop_unseen=drop_unseen, otherwise=otherwise)
    rows, key = rows or ONE_USER_ROWS, jax.random.key(seed)
    for warning in other_path_warnings(lanes, rows):
        note(f"warning: {warning}")
    start = [{"role": "system", "content": system}] if system else []
    messages = [*start]
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip() in ("", "/reset"):
            messages = [*start] if line.strip() else messages
            continue
        asked, key = (
            [*messages, {"role": "user", "content": line.strip()}],
            jax.random.fold_in(key, 1),
        )
        try:
            decision, stream = lanes.stream(
                Conversation.of(asked), max_tokens, sampling=None, key=key, rows=rows
            )
        except InputError as error:
            note(f"error: {error}; /reset forgets the earlier turns")
            continue
        say(f"[{decision.target}] ", end="")
        for text in stream:
            say(text, end="")
        reply = stream.reply()
        calls = "".join(f"{call.name}({call.arguments})" for call in reply.tool_calls)
        say(calls)
        messages = [*asked, {"role": "assistant", "content": reply.text + calls}]
