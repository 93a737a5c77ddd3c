"""The commands of `--help`, under headings in the order that a user needs them."""

from typing import Any

from typer.core import TyperGroup

_SECTIONS = {
    "Teach a skill": ("teach", "improve", "demo"),
    "Use it": ("run", "classify", "chat", "serve", "export"),
    "Check it, and keep it current": ("info", "audit", "quality-eval", "regate", "rollback"),
    "Find a difference": ("trace", "trace-transformers", "diff", "replay"),
    "cortiq's commands: files": ("convert", "verify", "dequant", "ppl"),
    "cortiq's commands: the steps of teach, by hand": (
        *("route-fit", "genome-verify", "dump-logits", "logits-compare", "route-eval"),
        "skill-gate",
    ),
    "cortiq's commands: tables and grown experts": (
        "lookup-build",
        "lookup-policy",
        "grow",
        "growth-eval",
    ),
}


class InSections(TyperGroup):
    def format_commands(self, context: Any, formatter: Any) -> None:
        listed = {name for names in _SECTIONS.values() for name in names}
        others = tuple(name for name in self.commands if name not in listed)
        width = max(map(len, self.commands))
        for heading, names in (_SECTIONS | {"Other": others}).items():
            # The whole first sentence, which is wrapped and not cut.
            rows = [(n.ljust(width), self.commands[n].get_short_help_str(200)) for n in names]
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)
