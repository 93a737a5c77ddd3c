"""From a run's settings to its model, data, method and encoder, before any work."""

from dataclasses import dataclass, replace
from pathlib import Path

from cmfjax import cmf
from cmfjax._io import hosts
from cmfjax._io.files import Json, model_stem
from cmfjax._io.progress import Progress, silent
from cmfjax._io.remote import Remote
from cmfjax.cmf.kinds import LOOKUP, kind_of
from cmfjax.cmf.status import Status
from cmfjax.data.turns import untaught_replies
from cmfjax.errors import InputError
from cmfjax.gates.checks.scorers import METRICS
from cmfjax.gates.dumps import refuse_masks
from cmfjax.gates.leakage import require_gate_rows
from cmfjax.gates.lifecycle.versions import current_version, next_version
from cmfjax.model.encoder.stored import StoredEncoder
from cmfjax.routing.descriptors import scored_classes
from cmfjax.routing.evidence import Evidence
from cmfjax.routing.fitting.fit import evidence_for_refit
from cmfjax.teach.config import TeachConfig
from cmfjax.teach.inputs import Inputs
from cmfjax.teach.material import Material
from cmfjax.teach.methods.choice import choose_encoder, choose_method, unused_settings
from cmfjax.teach.methods.method import Method
from cmfjax.teach.reading import read_inputs
from cmfjax.teach.settings import DataSettings, RouterSettings, RunSettings, TeacherSettings, part
from cmfjax.teach.teacher.calls import Calls
from cmfjax.teach.teacher.lessons import Teacher
from cmfjax.teach.workshop import Needs, Workshop

OWN_METRIC = "own"
_OF_ONE_RUN = {
    *("model", "id", "out", "replace", "examples", "encoder", "quant", "memory_limit"),
    *("prompt_column", "response_column", "encoding", "exclude_general", "allow_worse"),
    *TeacherSettings.__dataclass_fields__,
}


@dataclass(frozen=True)
class Prepared:
    config: TeachConfig
    base: cmf.CmfFile | None
    inputs: Inputs
    method: Method
    why: str | None
    encoder: StoredEncoder | None

    @classmethod
    def of(
        cls, config: TeachConfig, material: Material | None = None, progress: Progress = silent
    ) -> "Prepared":
        base = _open_base(config)
        config = _with_earlier_exclusions(_resolve_ids(config, base), base)
        inputs = _read_inputs(config, base, material, progress)
        method, why = choose_method(config, inputs.train)
        encoder = choose_encoder(config, method, base, inputs.train)
        return cls(config, base, inputs, method, why, encoder)

    @property
    def remarks(self) -> list[str]:
        found = [self.why] if self.why else []
        if unused := unused_settings(self.config, self.method.name):
            found.append(f"Unused settings, which belong to other methods: {', '.join(unused)}.")
        if untaught := untaught_replies(self.inputs.taught):
            found.append(
                f"Only each row's last reply is learned, so {untaught} earlier replies are context "
                "alone. To teach one, add a row that ends with it."
            )
        return found

    @property
    def _recipe(self) -> Json:
        """No path, server or function is kept, so a sidecar names nothing to open or run."""
        config, names = self.config, self.config.__dataclass_fields__.keys() - _OF_ONE_RUN
        chosen = {
            n: v for n in sorted(names) if (v := getattr(config, n)) != getattr(TeachConfig, n)
        }
        chosen = {name: v for name, v in chosen.items() if not isinstance(v, Path)}
        chosen |= {} if self.method.is_adopted else {"method": self.method.name}
        chosen |= {"encoder": "none"} if config.encoder == "none" else {}
        return chosen | ({"metric": OWN_METRIC} if config.metric not in METRICS else {})

    def workshop(
        self, folder: Path, cache: Path | None, keeps_work: bool, progress: Progress
    ) -> Workshop:
        run, router = part(self.config, RunSettings), part(self.config, RouterSettings)
        method, tokens = self.method, self.config.identity_tokens
        needs = Needs(method.is_adopted, method.reads_encoder, method.generates, tokens)
        given = self.inputs, needs, self.base, self.encoder
        return Workshop(run, router, *given, folder, cache, keeps_work, progress, self._recipe)


def _open_base(config: TeachConfig) -> cmf.CmfFile | None:
    path = Path(config.model)
    if not path.is_file() and path.suffix != ".cmf":
        return None
    base = cmf.open(path)
    refuse_masks(base)
    if len(base.parts) > 1 or not base.vocab:
        raise InputError(f"{path} is sharded or embeds no tokenizer, so it cannot take a skill")
    return base


def _resolve_ids(config: TeachConfig, base: cmf.CmfFile | None) -> TeachConfig:
    """`config` with the version that is to be replaced, and an id that is free."""
    if config.replace is not None:
        if base is None:
            raise InputError("--replace needs --model to be the .cmf file that holds the skill")
        current = current_version(base, config.replace)
        if kind_of(base.skill(current)) is LOOKUP:
            raise InputError(f"{current!r} is a table, which teach cannot replace")
        new_id = next_version(base, current) if config.id == config.replace else config.id
        config = replace(config, id=new_id, replace=current)
    if base is not None and config.id in base.skills:
        raise InputError(
            f"{base.path} already has a skill {config.id!r}; choose another id, "
            f"or update it with --replace {config.id}"
        )
    return config


def _with_earlier_exclusions(config: TeachConfig, base: cmf.CmfFile | None) -> TeachConfig:
    """Built-in prompts that an active skill is meant to take are not general for later ones."""
    terms = list(config.exclude_general)
    for skill in scored_classes(base.header) if base else ():
        if Status.ACTIVE.holds(skill) and isinstance(origin := skill.get("origin"), dict):
            terms += origin.get("exclude_general", [])
    return replace(config, exclude_general=tuple(dict.fromkeys(terms)))


def _read_inputs(
    config: TeachConfig, base: cmf.CmfFile | None, material: Material | None, progress: Progress
) -> Inputs:
    data, router = part(config, DataSettings), part(config, RouterSettings)
    evidence, staying = Evidence({}), []
    if base is not None:
        ranked = [skill["id"] for skill in scored_classes(base.header)]
        staying = [name for name in ranked if name != config.replace]
        evidence = evidence_for_refit(base, ranked)
        require_gate_rows(evidence, [n for n in staying if Status.ACTIVE.holds(base.skill(n))])
    material = material or Material.read(data, evidence, _teacher(config, progress))
    return read_inputs(data, router, evidence, staying, material)


def _teacher(config: TeachConfig, progress: Progress) -> Teacher | None:
    if (remote := Remote.of("teacher", config.teacher, config.teacher_model)) is None:
        return None
    # Each host would pay for the same answers.
    allowed = 0 if hosts.several() else config.teacher_calls
    journal = config.out.with_name(f"{model_stem(config.out)}.teacher.jsonl")
    calls = Calls(remote, journal, allowed, progress)
    return Teacher(part(config, TeacherSettings), calls, config.seed)
