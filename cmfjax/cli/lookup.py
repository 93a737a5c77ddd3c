"""Commands on lookup tables."""

import json
from pathlib import Path
from typing import Annotated

import typer

from cmfjax._io.files import publish, read_text, refuse_existing
from cmfjax.cli.options import (
    AlwaysJson,
    Encoding,
    ForceFlag,
    ModelFile,
    PromptColumn,
    ResponseColumn,
    SkillId,
)
from cmfjax.cli.output import say_json
from cmfjax.errors import InputError

commands = typer.Typer()
Policy = Annotated[str, typer.Option(help="router_and_key or key_first.")]


@commands.command()
def lookup_build(
    base: ModelFile,
    entries: Annotated[Path, typer.Option(help="cortiq's JSONL, or a key and an answer a row.")],
    skill_id: SkillId,
    out: Annotated[Path, typer.Option(help="A copy of FILE with the table.")],
    langs: Annotated[str | None, typer.Option(help="With commas. Default: all.")] = None,
    name: Annotated[str | None, typer.Option()] = None,
    on_duplicate: Annotated[str, typer.Option(help="error, first or last.")] = "error",
    drop_keys: Annotated[Path | None, typer.Option(help="Keys to leave out, one a line.")] = None,
    probe_prompts: Annotated[
        Path | None, typer.Option(help="Report keys that many of these hit.")
    ] = None,
    suspicious_share: Annotated[float, typer.Option(min=0, max=1)] = 0.02,
    general_prompts: Annotated[
        Path | None,
        typer.Option("--general", "--general-prompts", help="Report strong keys in these."),
    ] = None,
    general_stop_out: Annotated[Path | None, typer.Option(help="Write those keys here.")] = None,
    fit_questions: Annotated[
        Path | None, typer.Option(help="Write questions for route-fit.")
    ] = None,
    gate_questions: Annotated[
        Path | None, typer.Option(help="Write others for route-eval.")
    ] = None,
    policy: Policy = "router_and_key",
    prompt_column: PromptColumn = None,
    response_column: ResponseColumn = None,
    encoding: Encoding = None,
    force: ForceFlag = False,
    as_json: AlwaysJson = False,
) -> None:
    """Append a table to a copy of a genome, in quarantine.

    Entries are keys and answers, or cortiq's JSONL with synonyms, languages and fields. A key has
    up to four words, and matches without case, punctuation or Latin accents, and by English or
    Russian stem. A message gets the card, or a field that it asks for by name. With no key in the
    last message, six earlier turns are searched.

    Under the policy `key_first`, a table also takes a request that the router gave the backbone, if
    it has a strong key: two words of three letters, and no digit. Each such general prompt is a
    false accept and fails G2; --general-stop-out finds those keys, for --drop-keys.
    """
    from cmfjax.data import Columns, read_prompts
    from cmfjax.skills.lookup.entries import read_entries
    from cmfjax.skills.lookup.questions import make_questions
    from cmfjax.skills.lookup.record import build_lookup, count_keys, keys_behind

    if general_stop_out and not general_prompts:
        raise InputError("--general-stop-out needs --general")
    inputs = [entries, drop_keys, probe_prompts, general_prompts]
    refuse_existing(out, force, inputs)  # the base may be the output, which only adds to it
    for path in filter(None, (general_stop_out, fit_questions, gate_questions)):
        refuse_existing(path, force, [base, *inputs])
    probe, general = (
        [row.prompt for row in read_prompts(path, Columns(encoding=encoding))] if path else []
        for path in (probe_prompts, general_prompts)
    )
    stop_list = (
        [
            line
            for line in read_text(drop_keys, encoding).split("\n")
            if not line.lstrip().startswith("#")
        ]
        if drop_keys
        else []
    )
    table = read_entries(entries, Columns(prompt_column, response_column, encoding=encoding))
    report = build_lookup(
        base,
        table,
        skill_id,
        out,
        langs=[lang.strip() for lang in langs.split(",")] if langs else None,
        name=name,
        on_duplicate=on_duplicate,
        stop_list=stop_list,
        policy=policy,
        overwrite=force,
    )
    probed = count_keys(out, skill_id, probe, strong_only=False)
    report["suspicious_keys"] = {
        key: n for key, n in probed.most_common() if n > suspicious_share * len(probe)
    }
    report["general_keys"] = dict(
        count_keys(out, skill_id, general, strong_only=True).most_common()
    )
    if general_stop_out:
        _write_lines(general_stop_out, keys_behind(report["general_keys"], table))
    dropped = {
        key
        for why, keys in report["dropped_keys"].items()
        if why in ("empty", "too_long", "stop_listed")
        for key in keys
    }
    questions = make_questions(
        table, [key for entry in table for key in entry.keys if key not in dropped]
    )
    for destination, asked in zip((fit_questions, gate_questions), questions, strict=True):
        if destination:
            _write_lines(
                destination, [json.dumps({"prompt": q}, ensure_ascii=False) for q in asked]
            )
    say_json(report)


def _write_lines(path: Path, lines: list[str]) -> None:
    with publish(path) as stream:
        stream.write("".join(f"{line}\n" for line in lines).encode())


@commands.command()
def lookup_policy(
    file: ModelFile,
    skill_id: SkillId,
    policy: Policy,
    keep_gate: Annotated[
        bool, typer.Option("--keep-gate", help="Stay active without a new gate.")
    ] = False,
    as_json: AlwaysJson = False,
) -> None:
    """Choose whether a strong key may take a request that the router gave the backbone."""
    from cmfjax.skills.lookup.record import set_lookup_policy

    say_json(set_lookup_policy(file, skill_id, policy, keep_gate=keep_gate))
