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

# With the folder on the include path, NAME.h would be found in place of these: the headers of C and POSIX, and those
# that the usual C libraries and compilers include from them.
_SYSTEM_HEADERS = """
assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign stdarg stdatomic stdbit
stdbool stdckdint stddef stdint stdio stdlib stdnoreturn string tgmath threads time uchar wchar wctype
aio cpio dirent dlfcn fcntl fmtmsg fnmatch ftw glob grp iconv langinfo libgen libintl monetary mqueue ndbm netdb
nl_types poll pthread pwd regex sched search semaphore spawn strings syslog tar termios ulimit unistd utime utmpx
wordexp alloca byteswap endian features malloc memory mm_malloc syscall ucontext xlocale availability targetconditionals
corecrt crtdefs sal vadefs vcruntime windows
"""


def _is_taken_in_c(stem: str) -> bool:
    """The header of "cl" would declare OpenCL's own type, cl_kernel. Some file systems ignore case."""
    return stem == "cl" or stem.lower() in _SYSTEM_HEADERS.split() or stem.lower().endswith("intrin")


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
        loses_letters = not all(in_ascii(each) for each in kernel if each.isalnum())
        if other in self._claims or _is_taken_in_c(plain) or loses_letters:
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
