import json
import shutil

import pytest

from cmfjax import cmf
from cmfjax.gates import dump_logits, genome_verify, logits_compare
from cmfjax.routing import Lanes
from cmfjax.routing.lookup.step import generation_text
from cmfjax.skills.lookup.record import set_lookup_policy
from tests.support import tables, tiny
from tests.support.tables import asking


@pytest.fixture(scope="module")
def routed(genome, tmp_path_factory):
    return tables.build_routed(genome, tmp_path_factory.mktemp("plants"))


@pytest.fixture
def key_first(routed, tmp_path):
    shutil.copytree(routed.parent, tmp_path, dirs_exist_ok=True)
    set_lookup_policy(tmp_path / routed.name, "plants", "key_first")
    return tmp_path / routed.name


@pytest.mark.parametrize(
    ("message", "answer", "match"),
    [
        ("Tell me of the Balsam Fir", "A conifer of the north. It is tall.", "exact"),
        ("What family is that tree (Abies balsamea)?", "Pinaceae", "exact"),
        ("height of balsam fir", "20 m", "exact"),
        ("Семейство пихты бальзамической?", "Сосновые", "stem"),
        ("Что такое fragaria?", "A low plant.", "exact"),
        ("fragaria or wild strawberries", "A low plant.", "stem"),
    ],
)
def test_pinned_answers(routed, message, answer, match):
    [reply] = Lanes(routed).run([message], 4, route="plants")
    assert (reply.text, reply.decision.to_json()["lookup_match"]) == (answer, match)


def test_the_three_modes_and_a_miss(routed, genome):
    def reply(mode, message):
        return Lanes(routed, include_quarantine=True, lookup_mode=mode).run([message], 4)[0]

    def backbone(text):
        return Lanes(genome).run([text], 4)[0].text

    message = asking("balsam fir family")
    assert reply("answer", message).text == "Pinaceae"
    in_context = reply("context", message)
    card = "A conifer of the north.\nFamily: Pinaceae"
    shown = f"Справочная карточка / Reference card:\n{card}\n\n{message}"
    assert (generation_text(in_context.decision, message), in_context.text) == (
        shown,
        backbone(shown),
    )
    for mode, text in (("off", message), ("answer", asking("oak"))):
        passed_on = reply(mode, text)
        assert (passed_on.decision.skill, passed_on.decision.picked, passed_on.text) == (
            None,
            "plants",
            backbone(text),
        )


def test_the_key_is_remembered_for_six_turns(routed):
    histories = [["fragaria", "balsam fir", *["hm"] * n] for n in (4, 5)]
    recalled, forgotten = Lanes(routed).decide(["its family?"] * 2, "plants", history=histories)
    assert (recalled.lookup.hit.answer, recalled.lookup.hit.turn, forgotten.skill) == (
        "Pinaceae",
        5,
        None,
    )


def test_key_first_takes_only_strong_keys_of_the_current_message(routed, key_first):
    prompts = [
        "where can i buy a balsam fir",
        "where can i buy some fragaria",
        "where can i buy one",
    ]
    history = [[], [], ["balsam fir"]]

    def deciders(path, **options):
        return [d.decided_by for d in Lanes(path, **options).decide(prompts, history=history)]

    assert deciders(key_first, include_quarantine=True) == ["key_first", None, None]
    assert deciders(routed, include_quarantine=True) == deciders(key_first) == [None] * 3
    assert deciders(key_first, include_quarantine=True, lookup_mode="off") == [None] * 3
    cmf.update_header(key_first, lambda header: header["skills"][0].update(prompt_contract="other"))
    assert deciders(key_first, include_quarantine=True) == [None] * 3


def test_a_common_key_fails_both_gates_and_is_named(genome, key_first, tmp_path, cli):
    prompts = tiny.write_jsonl(tmp_path / "g.jsonl", tiny.short_general_prompts()[:520])
    command = [
        "route-eval",
        key_first,
        "--prompts-jsonl",
        prompts,
        "--expect",
        "backbone",
        "--include-quarantine",
        "--json",
    ]
    outcome = cli(*command)
    assert (outcome.code, outcome.json["key_first_records"]) == (1, ["plants"])
    assert outcome.json["key_first_accepts"] == outcome.json["errors"] > 10
    assert "the key 'how many'" in outcome.err
    alone = cli(*command, "--router-only")
    assert alone.code == 0
    (tmp_path / "alone.json").write_text(alone.out)
    assert (
        "without the key_first step"
        in cli(
            "skill-gate",
            key_first,
            "--id",
            "plants",
            "--status",
            "active",
            "--gate",
            tmp_path / "alone.json",
        ).err
    )

    few = tiny.write_jsonl(tmp_path / "few.jsonl", ["who wrote Hamlet", "how many moons are there"])
    for name, model in (("a", genome), ("b", key_first)):
        dump_logits(model, few, tmp_path / name, tokens=2, include_quarantine=True)
    report = logits_compare(tmp_path / "a", tmp_path / "b")
    assert (
        report["bit_identical"],
        report["a_backbone_b_key_first_indices"],
        report["g2_pass"],
    ) == (2, [1], False)


@pytest.mark.parametrize(("flags", "status"), [([], "stale_regate"), (["--keep-gate"], "active")])
def test_switching_an_active_table_to_key_first(routed, tmp_path, cli, flags, status):
    path = shutil.copy(routed, tmp_path)
    cmf.update_header(
        path,
        lambda header: header["skills"][0].update(status="active", gate={"status": "measured"}),
    )
    command = ["lookup-policy", path, "--id", "plants", "--policy", "key_first", *flags]
    assert cli(*command).json["status_to"] == cmf.open(path).skill("plants")["status"] == status
    assert not cli(*command).json["changed"]
    assert [event["event"] for event in cmf.open(path).header["lineage"]].count(
        "lookup_policy"
    ) == 1


def build(cli, genome, entries, *flags):
    return cli(
        "lookup-build",
        genome,
        "--entries",
        entries,
        "--id",
        "t",
        "--out",
        entries.with_name("t.cmf"),
        "--force",
        *flags,
    )


def test_dropped_shared_and_colliding_keys_are_reported(genome, tmp_path, cli):
    def entries(*key_lists):
        return tiny.write_jsonl(
            tmp_path / "e.jsonl", [{"keys": keys, "en": {"card": keys[0]}} for keys in key_lists]
        )

    table = entries(["fir", "FIR", "?!", "a b c d e", "plant"], ["pine", "fir"])
    assert "'fir' is on lines 1 and 2" in build(cli, genome, table).err
    (tmp_path / "stop").write_text("# too general\nPlant\n")
    report = build(
        cli, genome, table, "--on-duplicate", "last", "--drop-keys", tmp_path / "stop"
    ).json
    expected = {
        "repeated": ["FIR"],
        "empty": ["?!"],
        "too_long": ["a b c d e"],
        "stop_listed": ["plant"],
        "shared": ["fir"],
    }
    assert (report["dropped_keys"], report["lines_without_keys"]) == (expected, [1])
    assert genome_verify(genome, tmp_path / "t.cmf")["pass"]
    assert (
        "one hash64"
        in build(cli, genome, entries(["eastern western fir"], ["western eastern fir"])).err
    )


def test_general_prompts_give_a_stop_list(genome, lesson, tmp_path, cli):
    flags = [
        "--general-prompts",
        lesson["general"],
        "--general-stop-out",
        tmp_path / "stop",
        "--probe-prompts",
        lesson["general"],
    ]
    report = build(cli, genome, tiny.write_jsonl(tmp_path / "e.jsonl", tables.ENTRIES), *flags).json
    assert list(report["general_keys"]) == list(report["suspicious_keys"]) == ["how many"]
    assert (tmp_path / "stop").read_text() == "how many\n"


def test_a_two_column_table_from_a_spreadsheet(genome, tmp_path, cli):
    (tmp_path / "t.csv").write_text(
        'Our trees\r\n\r\nKey;Answer\r\nfir;"Tall; green"\r\n;\r\noak;Broad\r\n', "utf-8-sig"
    )
    assert build(cli, genome, tmp_path / "t.csv").json["entries"] == 2
    assert cli("run", tmp_path / "t.cmf", "-p", "A fir?", "--route", "t").out == "Tall; green\n"


def test_all_elements_are_answered_and_get_separate_questions(shared, genome, tmp_path, cli):
    source = shutil.copyfile(shared / "prompts/elements.table.jsonl", tmp_path / "elements.jsonl")
    build(
        cli,
        genome,
        source,
        "--fit-questions",
        tmp_path / "fit",
        "--gate-questions",
        tmp_path / "gate",
    )
    rows = tiny.read_jsonl(source)
    replies = cli(
        "run", tmp_path / "t.cmf", "--prompts-jsonl", source, "--route", "t", "--json"
    ).json
    assert [reply["text"] for reply in replies] == [row["response"] for row in rows]
    fit, gate = (
        {json.dumps(row) for row in tiny.read_jsonl(tmp_path / name)} for name in ("fit", "gate")
    )
    assert len(rows) == 118 < len(gate) < len(fit)
    assert not fit & gate
    assert any("weight" in question for question in gate)
