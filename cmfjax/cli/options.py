"""Arguments and options that several commands take.

One idea has one flag. A second name is only ever the spelling of the upstream program.
"""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from cmfjax.cli.runtime import configure_jax
from cmfjax.errors import InputError

ModelFile = Annotated[Path, typer.Argument(metavar="FILE", help="A .cmf file.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]
ForceFlag = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
SkillId = Annotated[str, typer.Option("--id", help="The skill.")]
Quarantined = Annotated[
    bool, typer.Option("--include-quarantine", help="Let any skill that is not retired win.")
]
Bound = Annotated[
    float, typer.Option(min=0, max=1, help="The limit on the false-accept upper bound.")
]
LookupMode = Annotated[str | None, typer.Option(help="What a table does: answer, context or off.")]
# cortiq's commands of these names always print JSON; the flag is accepted for uniformity.
AlwaysJson = Annotated[
    bool, typer.Option("--json", help="The output is JSON with or without this.")
]
PromptFile = Annotated[Path, typer.Option(help="Prompts, as JSONL, JSON, CSV, TSV or text.")]
PromptColumn = Annotated[str | None, typer.Option(help="The column that holds the prompts.")]
ResponseColumn = Annotated[str | None, typer.Option(help="The column that holds the responses.")]
Encoding = Annotated[
    str | None, typer.Option(help="Of text files that are not UTF-8, such as cp1252.")
]
METRIC_HELP = "auto, labels, exact_match, json, chrf, loss, or your own module:function."
MinScore = Annotated[
    float | None, typer.Option(help="The least score. Default: 0.5, and none for free text.")
]
FrameName = Annotated[
    str | None, typer.Option("--frame", help="The chat frame: template, cmf-im-v1, raw or classic.")
]
Packed = Annotated[
    bool, typer.Option("--packed", help="Keep 8-bit and 4-bit weights packed in memory.")
]
DropUnseen = Annotated[
    bool,
    typer.Option(
        "--drop-unseen/--keep-unseen",
        help="Leave out the context that a skill never saw, or let it turn the skill off.",
    ),
]
Otherwise = Annotated[
    str | None, typer.Option(help="The reply to what no skill takes, in place of the backbone's.")
]
Rows = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="Sequences in a decoding step, which can change a reply's last bits.  "
        "[default: 16 on a CPU and 64 on a GPU; 1 for `chat` and `run -p`]",
    ),
]


def _compute_in(context: typer.Context, name: str | None) -> str | None:
    if name is not None:
        configure_jax()
        from cmfjax.model.settings import computing_in

        context.with_resource(computing_in(name))
    return name


# The option takes effect by itself, for as long as the command runs.
Precision = Annotated[
    str | None, typer.Option(callback=_compute_in, help="f32 (the default) or bf16.")
]


def _join_hosts(context: typer.Context) -> None:
    address, count, index = map(context.params.get, ("coordinator", "hosts", "host_index"))
    if address is None and count is None and index is None:
        return
    port = re.fullmatch(r".+:([0-9]{1,5})", address or "")
    if not port or not 0 < int(port[1]) < 2**16:
        raise InputError("several hosts need --coordinator, as the HOST:PORT of host 0")
    if count is None or index is None or index >= count:
        raise InputError("--coordinator needs --hosts N, and a --host-index from 0 to N - 1")
    configure_jax()
    import jax

    # The coordinator asks no password, and by default it would listen on every interface.
    jax.distributed.initialize(
        address,
        count,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


def _spread(context: typer.Context, count: int | None) -> int | None:
    _join_hosts(context)
    sharded = context.params["shard_weights"]
    if count or sharded or context.params.get("coordinator"):
        configure_jax()
        from cmfjax import devices

        context.with_resource(devices.use(count, shard_weights=sharded))
    return count


# Like `Precision`. The options that it reads are eager, so that they are known by then.
Devices = Annotated[
    int | None, typer.Option(min=1, callback=_spread, help="How many to spread the work over.")
]
ShardWeights = Annotated[
    bool,
    typer.Option(
        "--shard-weights", is_eager=True, help="Split each matrix over --devices, or over all."
    ),
]
Coordinator = Annotated[
    str | None, typer.Option(is_eager=True, help="HOST:PORT of host 0, to teach on several hosts.")
]
Hosts = Annotated[int | None, typer.Option(min=1, is_eager=True, help="How many take part.")]
HostIndex = Annotated[int | None, typer.Option(min=0, is_eager=True, help="This one, from 0.")]


def runs_a_model(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that say how the model runs. The command itself never reads them."""

    @wraps(command, ("__name__", "__doc__"))
    def run(
        *,
        precision: Precision = None,
        devices: Devices = None,
        shard_weights: ShardWeights = False,
        **own: Any,
    ) -> None:
        configure_jax()
        command(**own)

    *added, _ = inspect.signature(run, follow_wrapped=False).parameters.values()
    own = inspect.signature(command).parameters.values()
    vars(run)["__signature__"] = inspect.Signature([*own, *added])
    return run
