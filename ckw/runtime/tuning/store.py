"""Tuning results on disk: one JSON file for each key, replaced whole, so that no reader needs a lock."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import uuid
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

from ckw.errors import ArgumentError
from ckw.runtime.caches import Cache, forget_plans
from ckw.runtime.device.build import file_name
from ckw.runtime.device.context import existing_context
from ckw.runtime.device.environment import cache_folder
from ckw.runtime.tuning.identity import digest
from ckw.runtime.tuning.trial import Point, Result, Status, TuningWarning
from ckw.runtime.tuning.verdicts import Rejection, StoredResult, chosen, for_other_arguments, merged, point_data

FORMAT, VERSION = "ckw-tuning", 1
Folder = str | os.PathLike[str] | None


def _point(data: dict[str, Any]) -> Point:
    groups = sorted((stage, tuple(sizes)) for stage, sizes in data["work_group"].items())
    if not all(type(size) is int and size > 0 for _, sizes in groups for size in sizes):
        raise ValueError("a work-group size is not a positive integer")
    choices = [(name, json.dumps(value, sort_keys=True)) for name, value in data["choices"].items()]
    return Point(tuple(choices), tuple(groups))


def _seconds(value: Any) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{value} is not a time")
    return float(value)


def _trial(data: dict[str, Any]) -> tuple[Point, Result]:
    if data["status"] not in get_args(Status):
        raise ValueError(f"{data['status']!r} is not a status")
    seconds = _seconds(data["seconds"]) if data["status"] == "ok" else None
    shares = tuple((stage, float(share)) for stage, share in data["shares"].items())
    return _point(data), Result(data["status"], seconds, str(data["reason"]), shares)


def _rejection(data: dict[str, Any]) -> Rejection:
    return Rejection(*_trial(data), str(data["judge"]), bool(data["any_group"]))


def _trial_data(point: Point, result: Result) -> dict[str, Any]:
    return {**point_data(point), **vars(result), "shares": dict(result.shares)}


def _encode(results: Iterable[StoredResult]) -> str:
    entries = [
        {
            "key": each.key,
            "best": each.best and {**point_data(each.best), "seconds": each.seconds},
            "default_seconds": each.default_seconds,
            "judge": each.judge,
            "trials": [_trial_data(*trial) for trial in each.trials.items()],
            "earlier": [
                {**_trial_data(x.point, x.result), "judge": x.judge, "any_group": x.any_group} for x in each.earlier
            ],
        }
        for each in results
    ]
    return json.dumps({"format": FORMAT, "version": VERSION, "results": entries}, indent=1) + "\n"


def _read(path: Path) -> list[StoredResult]:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise ValueError(f"its format is {data['format']!r}")
        if data["version"] <= VERSION:
            return [
                StoredResult(
                    {**each["key"], "kernel": str(each["key"]["kernel"]), "aliasing": each["key"]["aliasing"]},
                    str(each["judge"]),
                    _point(each["best"]) if each["best"] else None,
                    _seconds(each["best"]["seconds"]) if each["best"] else None,
                    _seconds(each["default_seconds"]) if each["default_seconds"] else None,
                    dict(map(_trial, each["trials"])),
                    tuple(map(_rejection, each.get("earlier", ()))),
                )
                for each in data["results"]
            ]
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read ({error.strerror})") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ArgumentError(f"{path} is damaged, or is not a file of tuning results ({error!r})") from None
    raise ArgumentError(f"{path} has format version {data['version']}, from a newer ckw; this one reads {VERSION}")


def _write(path: Path, results: Iterable[StoredResult]) -> None:
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("w", encoding="utf-8") as file:
            file.write(_encode(results))
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _read_or_report(path: Path) -> list[StoredResult]:
    try:
        return _read(path)
    except ArgumentError as error:
        warnings.warn(f"{error}; it is ignored and left as it is", TuningWarning, stacklevel=2)
        return []


def _contains(path: Path, text: bytes) -> bool:
    try:
        return text in path.read_bytes()
    except OSError:
        return False


# What could not be written, so that it still serves this process.
_unwritten: Cache[Path, StoredResult] = Cache(4096, clearable=False)


class ResultStore:
    def __init__(self, cache_dir: Folder = None) -> None:
        current = existing_context()
        self.root = (current.cache_dir if current and not cache_dir else cache_folder(cache_dir)) / "tuning"

    def knows(self, kernel: str) -> bool:
        """False if there is surely nothing for a kernel of this name. It spares most calls the work of a key."""
        return bool(_unwritten) or os.path.isdir(self.root / file_name(kernel))

    def _stem(self, key: dict[str, Any]) -> Path:
        name = digest({**key, "aliasing": []}) + (f"-{digest(key['aliasing'])}" if key["aliasing"] else "")
        return self.root / file_name(key["kernel"]) / name

    def has_aliased(self, key: dict[str, Any]) -> bool:
        """Whether there is a result for the same call with arguments that overlap."""
        stem = self._stem({**key, "aliasing": []})
        pattern = f"{stem.name}-*.json"
        return any(stem.parent.glob(pattern)) or any(path.match(pattern) for path in list(_unwritten))

    def _find(self, key: dict[str, Any]) -> tuple[Path, StoredResult | None]:
        """A file that cannot be read keeps its name, and the result takes the next one."""
        for number in itertools.count():
            path = Path(f"{self._stem(key)}{f'.{number}' if number else ''}.json")
            if path in _unwritten or not os.path.exists(path):
                break
            if found := [each for each in _read_or_report(path) if digest(each.key) == digest(key)]:
                return path, found[0]
        return path, _unwritten.get(path)

    def load(self, key: dict[str, Any]) -> StoredResult | None:
        return self._find(key)[1]

    def best(self, key: dict[str, Any]) -> Point | None:
        """The configuration for a call, which need not have a result of its own.

        Arguments that overlap take that of the same call without the overlap. Failing that, a default that failed with
        other arguments gives way to what replaced it there.
        """
        keys = [key, {**key, "aliasing": []}] if key["aliasing"] else [key]
        return chosen([*filter(None, map(self.load, keys)), *map(for_other_arguments, self._with_failed_default(key))])

    def _with_failed_default(self, key: dict[str, Any]) -> Iterator[StoredResult]:
        def code(key: dict[str, Any]) -> str:
            return digest({**key, "arguments": [], "aliasing": []})

        for _, results in self.files(key["kernel"], containing=b'"default_seconds": null'):
            for each in results:
                # A failure with overlapping arguments says nothing of others.
                if each.best and not each.default_seconds and not each.key["aliasing"] and code(each.key) == code(key):
                    yield each

    def save(self, new: StoredResult, *, searched: bool = True, final: bool = False) -> Path | None:
        """Adds to what is stored, as `merged` says. Writers take turns, so that none undoes another's rejection."""
        from ckw.runtime.tuning.turns import turn  # Most processes never store a result.

        with turn("tuning results", alone=True):
            path, old = self._find(new.key)
            return self._put(path, merged(old, new, searched=searched, final=final) if old else new)

    def _put(self, path: Path, new: StoredResult) -> Path | None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _write(path, [new])
        except OSError as error:
            if path not in _unwritten:
                message = f"tuning results cannot be stored in {self.root} ({error.strerror}) and end with this process"
                warnings.warn(f"{message}; set CKW_CACHE_DIR to a folder that can be written", TuningWarning, 2)
            _unwritten.put(path, new)
            return None
        _unwritten.pop(path, None)
        return path

    def files(self, kernel: str | None, containing: bytes = b"") -> Iterator[tuple[Path, list[StoredResult]]]:
        """Those that can be read and hold this kernel's results, or any kernel's. `containing` spares parsing some."""
        unwritten = {path: each for path, each in list(_unwritten.items()) if path.is_relative_to(self.root)}
        folder = self.root if kernel is None else self.root / file_name(kernel)
        for path in sorted({*folder.glob("*/*.json" if kernel is None else "*.json"), *unwritten}):
            if path in unwritten or not containing or _contains(path, containing):
                results = [unwritten[path]] if path in unwritten else _read_or_report(path)
                if results and all(kernel in (None, each.kernel) for each in results):
                    yield path, results


def tuning_results(kernel: str | None = None, *, cache_dir: Folder = None) -> list[StoredResult]:
    """The stored results of all kernels, or of the one with this name. It needs no device.

    >>> tuning_results("never_tuned")
    []
    """
    return [each for _, results in ResultStore(cache_dir).files(kernel) for each in results]


def export_tuning(path: str | os.PathLike[str], kernel: str | None = None, *, cache_dir: Folder = None) -> int:
    """Writes stored results to one file, for `import_tuning` elsewhere, and returns how many."""
    results = tuning_results(kernel, cache_dir=cache_dir)
    try:
        _write(Path(path), results)
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written ({error.strerror})") from None
    return len(results)


def import_tuning(*paths: str | os.PathLike[str], cache_dir: Folder = None) -> int:
    """Merges exported files into the store, and returns how many results they had.

    Of two for a key, the faster stays, unless the other has rejected it. If any file is damaged or from a newer
    version, nothing is imported.
    """
    results, store = [each for path in paths for each in _read(Path(path))], ResultStore(cache_dir)
    for each in results:
        store.save(each, searched=False)
    forget_plans()
    return len(results)


def clear_tuning(kernel: str | None = None, *, cache_dir: Folder = None) -> int:
    """Deletes stored results, and returns how many. Files that cannot be read are reported and left."""
    found = list(ResultStore(cache_dir).files(kernel))
    try:
        for path, _ in found:
            if _unwritten.pop(path, None) is None:
                path.unlink(missing_ok=True)
    except OSError as error:
        raise ArgumentError(f"{error.filename} cannot be deleted ({error.strerror})") from None
    finally:
        forget_plans()
    return sum(len(results) for _, results in found)
