"""Moves records between databases by export, import and merge. Records are streamed, never all held in memory."""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from tilewright import temporary
from tilewright.errors import InputError
from tilewright.records import limits
from tilewright.records.filters import EVERYTHING, Filter
from tilewright.records.profile import Profile
from tilewright.records.record import FORMAT_VERSION, RUN_FIELDS, Key, Record
from tilewright.records.store import validation
from tilewright.records.store.connection import path_of
from tilewright.records.store.output_file import replacing
from tilewright.records.store.store import Store

FilePath = str | os.PathLike[str]


def export_records(db: FilePath, output: FilePath | IO[str], where: Filter = EVERYTHING) -> int:
    """Write the matching records to a file or a stream as JSON Lines, and return their number."""
    count = 0
    with Store(db) as database, contextlib.ExitStack() as stack:
        database.refuse_orphans()
        stream = stack.enter_context(replacing(output)) if isinstance(output, str | os.PathLike) else output
        for record, profile in _with_profiles(database.records(where), database.profiles()):
            line = {"format": FORMAT_VERSION, "id": record.id, **record.to_dict()}
            if profile:
                line["model"] = {"id": profile.id, **profile.to_dict()}
            stream.write(json.dumps(line, separators=(",", ":")) + "\n")
            count += 1
    return count


def _with_profiles(records: Iterable[Record], profiles: list[Profile]) -> Iterator[tuple[Record, Profile | None]]:
    """Pair each record with the model profile to write on its line, if any.

    Every line of an export is a record, so a profile is attached to the first record of one of its operators that has
    no profile yet. If other profiles have taken all such records, one of them is repeated at the end.
    """
    # This maps the index of each unwritten profile to the latest record that could have carried it.
    waiting: dict[int, Record | None] = dict.fromkeys(range(len(profiles)))
    for record in records:
        key = record.key if waiting else None
        eligible = [index for index in waiting if key in profiles[index].keys]
        waiting.update(dict.fromkeys(eligible, record))
        if eligible:
            del waiting[eligible[0]]
            yield record, profiles[eligible[0]]
        else:
            yield record, None
    yield from ((record, profiles[index]) for index, record in waiting.items() if record)


def import_records(sources: FilePath | Iterable[FilePath], db: FilePath, where: Filter = EVERYTHING) -> int:
    """Add the records of exported files to a database, and return how many were new.

    The source "-" is standard input. If any line is bad, nothing changes.
    """
    return _add(db, _matching((entry for path in _paths(sources) for entry in _read(path)), where))


def merge(sources: FilePath | Iterable[FilePath], db: FilePath, where: Filter = EVERYTHING) -> int:
    """Add the records of other databases, all or none, and return how many were new."""
    target = path_of("db", db)

    def entries() -> Iterator[Record | Profile]:
        for path in _paths(sources):
            if not (path.exists() and target.exists() and path.samefile(target)):
                with Store(path) as source:
                    source.refuse_orphans()
                    yield from source.records(where)
                    yield from source.profiles()

    return _add(target, _matching(entries(), where))


def _matching(entries: Iterable[Record | Profile], where: Filter) -> Iterator[Record | Profile]:
    """Yield the matching records, and then the profiles of the models that any of those records belongs to."""
    if where == EVERYTHING:
        yield from entries
        return
    profiles: list[Profile] = []
    keys: set[Key] = set()
    for entry in entries:
        if isinstance(entry, Profile):
            profiles.append(entry)
        elif where.matches(entry):
            keys.add(entry.key)
            yield entry
    yield from (profile for profile in profiles if profile.keys & keys)


def _paths(sources: FilePath | Iterable[FilePath]) -> list[Path]:
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    return [path_of("a source", source) for source in sources]


def _add(db: FilePath, records: Iterable[Record | Profile]) -> int:
    """Add records and profiles to a database, and return how many records were new.

    A new database is filled under another name, so that a failure leaves no file behind.
    """
    target = path_of("db", db)
    if target.exists() or not os.access(target.parent, os.W_OK):
        with Store(target, write=True) as database:
            return database.add(records)
    with temporary.folder(target.parent) as folder:
        draft = Path(folder, target.name)
        with Store(draft, write=True) as database:
            added = database.add(records)
        try:
            os.link(draft, target)
        except OSError:  # another process has made it meanwhile, or this file system has no links
            with Store(draft) as source, Store(target, write=True) as database:
                return database.add(itertools.chain(source.records(), source.profiles()))
    temporary.flush(target.parent)
    return added


def _read(path: Path) -> Iterator[Record | Profile]:
    """Yield the checked records and profiles of an exported file."""
    standard_input = str(path) == "-"
    name = "standard input" if standard_input else path
    number, checked_run = 0, None
    try:
        with io.BufferedReader(io.FileIO(0 if standard_input else path, closefd=not standard_input)) as raw:
            start = raw.peek(16)
            if start.startswith(b"SQLite format 3"):
                raise InputError("it is a database, not an export; use merge")
            # PowerShell's > writes UTF-16.
            encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
            lines = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            for line in iter(functools.partial(lines.readline, limits.LINE_BYTES + 1), ""):
                number += 1
                if len(line) > limits.LINE_BYTES:
                    raise InputError(f"it is longer than {limits.LINE_BYTES >> 20} MiB")
                if line := line.lstrip("\ufeff").strip():
                    record, claimed_id, model = _parse(line)
                    run = repr([getattr(record, field) for field in RUN_FIELDS])
                    if run != checked_run:
                        validation.check_run(record)
                        checked_run = run
                    validation.check_measurement(record)
                    if claimed_id not in (None, record.id):
                        raise InputError("its content does not match its id; if you edited it, remove the id")
                    yield record
                    if model is not None:
                        yield _profile(model)
    except OSError as error:
        raise InputError(f"cannot read {name} ({error.strerror})") from None
    except ValueError as error:
        raise InputError(f"{name}, line {max(number, 1)}: {error}; nothing was imported") from None


def _profile(data: object) -> Profile:
    claimed_id = data.pop("id", None) if isinstance(data, dict) else None
    profile = validation.profile_from_json(data)
    if claimed_id not in (None, profile.id):
        raise InputError("its model does not match the model's id; if you edited it, remove that id")
    return profile


def _parse(line: str) -> tuple[Record, object, object]:
    """Return a line's record, which is not yet checked, and the values of its `id` and `model` fields."""
    limits.refuse_deep(line)
    try:
        data = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"it is not JSON ({error.msg} at character {error.pos + 1})") from None
    version = data.pop("format", None) if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise InputError("it is not a Tilewright record")
    if version > FORMAT_VERSION:
        raise InputError(f"it has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade Tilewright")
    claimed_id, model = data.pop("id", None), data.pop("model", None)
    return validation.from_json(data), claimed_id, model
