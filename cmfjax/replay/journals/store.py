"""The durable journal: one SQLite file. Records have the same fields as areev's.

Version 2 stores a checkpoint as a patch of the one before, and leaves out an effect's input where
that is the last checkpoint's context. Version 1 wrote both whole, which version 2 also allows,
so a journal is upgraded by its number alone, when it is first opened for writing.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cmfjax._io.files import Json, StrPath, explain_os_errors, read_json
from cmfjax.errors import FormatError
from cmfjax.replay.journals.runs import Recording
from cmfjax.replay.plans.catalog import Catalog
from cmfjax.replay.values.patches import patch_between, patched

_APPLICATION, _VERSION = int.from_bytes(b"cmfj", "big"), 2
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS definitions (address TEXT UNIQUE, section TEXT, body TEXT);
CREATE TABLE IF NOT EXISTS runs (run_id TEXT UNIQUE, parent TEXT, manifest TEXT, cancel TEXT);
CREATE TABLE IF NOT EXISTS records (
    run_id TEXT, section TEXT, call_id TEXT, resolved INTEGER, fields TEXT,
    UNIQUE (call_id, resolved)
);
CREATE INDEX IF NOT EXISTS records_by_run ON records (run_id);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {_VERSION};
COMMIT;
"""


def load(path: StrPath) -> Recording:
    """Read a journal, or a JSON file of runs, without writing to it."""
    with explain_os_errors("read", path), Path(path).open("rb") as stream:
        is_journal = stream.read(16) == b"SQLite format 3\0"
    if not is_journal:
        return Recording.from_json(read_json(path), str(path))
    with open_store(path, writable=False) as store:
        return store.read()


@contextmanager
def open_store(path: StrPath, writable: bool) -> Iterator["Store"]:
    store = Store(path, writable)
    try:
        store.check_format(writable)
        yield store
    finally:
        store.close()


def _shortened(fields: Json, written: dict[str, Json]) -> Json:
    before = written.get(fields["run_id"])
    if fields.get("checkpoint"):
        state = written[fields["run_id"]] = fields["context"]["scheduler"]
        if before:
            decisions = {"decisions": fields["context"]["decisions"]}
            return fields | {"context": decisions, "patch": patch_between(before, state)}
    elif before and fields.get("input") is before["context"]:
        return {name: value for name, value in fields.items() if name != "input"}
    return fields


class Store:
    def __init__(self, path: StrPath, writable: bool) -> None:
        self._path = path
        self._written: dict[str, Json] = {}
        """By run: the last checkpoint's state, if this connection wrote it."""
        uri = f"{Path(path).resolve().as_uri()}?mode={'rwc' if writable else 'ro'}"
        if writable and not Path(path).exists():
            with explain_os_errors("write", path):
                Path(path).touch(
                    0o600
                )  # it holds every input, and SQLite's side files take its mode
        with self._explained():
            self._db = sqlite3.connect(uri, uri=True, timeout=30)

    def check_format(self, writable: bool) -> None:
        if writable and not self._query("SELECT 1 FROM sqlite_master"):
            with self._explained():
                self._db.executescript(_SCHEMA)
        if self._query("PRAGMA application_id") != [(_APPLICATION,)]:
            raise FormatError(
                f"{self._path} is not a cmfjax journal; read areev's with `cmfjax replay import`"
            )
        [(version,)] = self._query("PRAGMA user_version")
        if not 1 <= version <= _VERSION:
            raise FormatError(
                f"{self._path} has journal version {version}, and this cmfjax reads 1 to {_VERSION}"
            )
        if writable and version < _VERSION:
            self._query(f"PRAGMA user_version = {_VERSION}")

    def close(self) -> None:
        self._db.close()

    def manifest(self, run_id: str) -> Json | None:
        return self._value("SELECT manifest FROM runs WHERE run_id = ?", run_id)

    def cancel(self, run_id: str) -> list[str] | None:
        return self._value("SELECT cancel FROM runs WHERE run_id = ?", run_id)

    def record(self, call_id: str, resolved: bool) -> Json | None:
        """An effect's result, or its intent."""
        query = "SELECT fields FROM records WHERE call_id = ? AND resolved = ?"
        return self._value(query, call_id, resolved)

    def add_run(self, manifest: Json, parent: str | None, catalog: Catalog) -> None:
        definitions = [
            (address, section, json.dumps(body))
            for section, table in (("tools", catalog.tools), ("workflows", catalog.workflows))
            for address, body in table.items()
        ]
        row = (manifest["run_id"], parent, json.dumps(manifest))
        with self._explained(), self._db:
            self._db.executemany("REPLACE INTO definitions VALUES (?, ?, ?)", definitions)
            self._db.execute("INSERT INTO runs VALUES (?, ?, ?, NULL)", row)

    def request_cancel(self, run_id: str, principal: str, reason: str) -> None:
        query = "UPDATE runs SET cancel = ? WHERE run_id = ? AND cancel IS NULL"
        with self._explained(), self._db:
            self._db.execute(query, (json.dumps([principal, reason]), run_id))

    def append(self, records: list[Json]) -> int:
        """Store all or none. An effect keeps its first intent and result. Counts the new ones."""
        written = dict(self._written)
        rows = [
            (
                fields["run_id"],
                "checkpoints" if fields.get("checkpoint") else "journal",
                fields.get("tool_call_id"),
                fields.get("status") != "pending",
                json.dumps(_shortened(fields, written)),
            )
            for fields in records
        ]
        query = "INSERT OR IGNORE INTO records VALUES (?, ?, ?, ?, ?)"
        with self._explained(), self._db:
            count = self._db.executemany(query, rows).rowcount
        self._written = written
        return count

    def read(self, run_id: str | None = None) -> Recording:
        """Every run, or one."""
        body: Json = {"tools": {}, "workflows": {}}
        chosen = ("WHERE run_id = ? " if run_id is not None else "") + "ORDER BY rowid"
        values = [] if run_id is None else [run_id]
        runs: dict[str, Json] = {}
        with self._explained(), self._db:
            self._db.execute("BEGIN")  # one snapshot, though a runner may be writing
            for address, section, text in self._query("SELECT * FROM definitions ORDER BY rowid"):
                body[section][address] = json.loads(text)
            for name, parent, text, _ in self._query(f"SELECT * FROM runs {chosen}", *values):
                manifest = json.loads(text)
                runs[name] = {
                    "run_id": name,
                    "manifest": manifest,
                    "journal": [],
                    "checkpoints": [],
                }
                if parent is None:
                    body["plan_hash"] = manifest.get("plan_hash")
            query = f"SELECT run_id, section, fields FROM records {chosen}"
            for name, section, text in self._query(query, *values):
                if name not in runs:
                    raise FormatError(f"{self._path} has records of '{name}' and no manifest")
                earlier = runs[name][section]
                earlier.append({"fields": self._whole(json.loads(text), earlier)})
        return Recording.from_json(body | {"runs": list(runs.values())}, str(self._path))

    def _whole(self, fields: Any, earlier: list[Json]) -> Any:
        if not isinstance(fields, dict) or "patch" not in fields:
            return fields
        try:
            state = patched(earlier[-1]["fields"]["context"]["scheduler"], fields["patch"])
            return fields | {"context": fields["context"] | {"scheduler": state}}
        except (ValueError, LookupError, TypeError) as error:
            place = f"run '{fields.get('run_id')}', checkpoints[{len(earlier)}]"
            raise FormatError(f"{self._path}: {place}: its patch is damaged: {error}") from None

    def _query(self, query: str, *values: Any) -> list[Any]:
        with self._explained():
            return self._db.execute(query, values).fetchall()

    def _value(self, query: str, *values: Any) -> Any:
        rows = self._query(query, *values)
        with self._explained():
            return json.loads(rows[0][0]) if rows and rows[0][0] else None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, json.JSONDecodeError) as error:
            advice = ""
            if getattr(error, "sqlite_errorname", "") == "SQLITE_READONLY_ROLLBACK":
                advice = "; a write was cut short, and resuming the run will undo it"
            raise FormatError(f"cannot use the journal {self._path}: {error}{advice}") from error
