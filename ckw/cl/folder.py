"""Names the files of an export, so that those of different kernels never replace each other in one folder."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ckw.cl.names import identifier, in_ascii


def is_anonymous(function: Callable[..., Any]) -> bool:
    return getattr(inspect.unwrap(function), "__name__", "<lambda>") == "<lambda>"


def marked(name: str, parts: Iterable[bytes]) -> str:
    """An identifier like the name, with a digest of what tells its kernel from others."""
    return f"{identifier(name).rstrip('_')}_{hashlib.sha256(b'/'.join(parts)).hexdigest()[:8]}"


def _read(path: Path) -> tuple[str | None, list[str]] | None:
    """A manifest's kernel, which early ones do not name, and its files of data. None for any other file."""
    try:
        manifest = json.loads(path.read_bytes())
        files = [str(each["file"]) for each in manifest["arguments"] if "file" in each]
        return (manifest.get("kernel"), files) if manifest["format"] == "ckw-export" else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


class Folder:
    """What the manifests in a folder claim. Names that differ only in case clash, as they do on some file systems."""

    def __init__(self, path: Path) -> None:
        manifests = (each.with_suffix(".json") for each in path.glob("*.cl"))
        self._claims = {each.stem: found for each in manifests if (found := _read(each))}

    def stem(self, kernel: str) -> str:
        """That of a kernel's earlier export, or else its plain name unless that is taken or has lost letters."""
        plain, other = identifier(kernel), marked(kernel, [kernel.encode(errors="replace")])
        # The header of "cl" would declare OpenCL's own type, cl_kernel.
        if other in self._claims or plain == "cl" or not all(in_ascii(each) for each in kernel if each.isalnum()):
            return other
        if plain in self._claims:
            return plain if self._claims[plain][0] in (kernel, None) else other
        return other if plain.lower() in map(str.lower, self._claims) else plain

    def data_files(self, stem: str, arrays: Iterable[str]) -> dict[str, str]:
        """For each array NAME.bin, or if that is taken, STEM.NAME.bin."""
        taken = {file.lower() for owner, (_, files) in self._claims.items() if owner != stem for file in files}
        files = {}
        for name in arrays:
            numbered = (f"{stem}.{name}.{number}.bin" for number in itertools.count(1))
            wishes = itertools.chain([f"{name}.bin", f"{stem}.{name}.bin"], numbered)
            files[name] = next(each for each in wishes if each.lower() not in taken)
            taken.add(files[name].lower())
        return files
