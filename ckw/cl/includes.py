"""OpenCL C in files, and the files that it includes."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from ckw.errors import ArgumentError

_COMMENT = r"//(?:\\\n|[^\n])*|/\*(?:[^*]|\*(?!/))*\*/"
_BLANK = r"(?:[ \t]|\\\n|/\*(?:[^*]|\*(?!/))*\*/)*"
# Comments and strings are matched too, so that what looks like a directive inside one is passed over.
_DIRECTIVE = re.compile(
    rf"^{_BLANK}#{_BLANK}(?:(?P<once>pragma[ \t]+once\b)|include\b{_BLANK}"
    rf'(?:"(?P<quoted>[^"\n]*)"|<(?P<angled>[^>\n]*)>|(?P<macro>\w+)))'
    rf'|{_COMMENT}|"(?:\\.|[^"\\\n])*"',
    re.MULTILINE,
)
_FILE_NAME = re.compile(r'"([^"\n]+)"|([\w./\\-]+)')
_FOLDER_OPTION = re.compile(r"(?:^|\s)-I\s*(\"[^\"]*\"|\S+)")


def read(path: str | os.PathLike[str]) -> str:
    try:
        text = Path(path).read_text("utf-8-sig", errors="replace")  # Only a comment can hold what is not UTF-8.
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read ({error.strerror})") from None
    if "\0" in text:
        raise ArgumentError(f"{path} is UTF-16 or UTF-32, or is not text; save it as UTF-8")
    return text


def quoted(options: Sequence[str | os.PathLike[str]]) -> tuple[str, ...]:
    """The options as text, with quotes round each folder that has a space in its name."""

    def quote(option: str) -> str:
        flag = "-I" if option.startswith("-I") else ""
        folder = option.removeprefix(flag).lstrip()
        return f'{flag}"{folder}"' if " " in folder and os.path.isdir(folder) else option

    return tuple(quote(os.fspath(each)) for each in options)


def other_options(options: Sequence[str]) -> list[str]:
    """Those that do not just name a folder of includes."""
    return shlex.split(_FOLDER_OPTION.sub("", " ".join(options)))


def _line(options: Sequence[str]) -> str:
    """The options as the compiler gets them."""
    return " ".join([*options, os.environ.get("PYOPENCL_BUILD_OPTIONS", "")])


def _folders(options: Sequence[str]) -> list[Path]:
    return [Path(each.strip('"')) for each in _FOLDER_OPTION.findall(_line(options))]


def _named(directive: re.Match[str]) -> str:
    return directive["quoted"] or directive["angled"] or ""


def _files(name: str, folders: Sequence[Path]) -> Iterator[Path]:
    return (Path(folder, name).resolve() for folder in folders if os.path.isfile(Path(folder, name)))


def included(source: str, options: Sequence[str]) -> dict[Path, str]:
    """The text of every file that the source may include.

    Conditions are ignored and each folder is searched, since a file too many costs at most a build.
    """
    found: dict[Path, str] = {}
    if "include" not in source + _line(options):
        return found
    folders, texts = [Path(), *_folders(options)], [(source, Path()), (_line(options), Path())]
    computed = "-include" in _line(options)

    def add(name: str, homes: Sequence[Path]) -> None:
        for path in _files(name, [*homes, *folders]):
            if path not in found:
                found[path] = read(path)
                texts.append((found[path], path.parent))

    for text, home in texts:
        for directive in _DIRECTIVE.finditer(text):
            computed |= bool(directive["macro"])
            add(_named(directive), [home])
    for text, _ in texts if computed else ():  # A macro names a file, and any word of any text may be that name.
        homes = [*dict.fromkeys(home for _, home in texts)]
        for name in dict.fromkeys(map("".join, _FILE_NAME.findall(text))):
            with contextlib.suppress(ArgumentError):
                add(name, homes)
    return found


def for_driver(source: str, options: Sequence[str], home: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """The source and options to build with. `home` names the source's own folder, which is searched last if need be.

    PoCL finds no folder whose name is in quotes or has a space, so the files are then written into the source.
    """
    options = (*options, *(home if included(source, [*options, *home]) != included(source, options) else ()))
    if any('"' in folder for folder in _FOLDER_OPTION.findall(" ".join(options))):
        with contextlib.suppress(ArgumentError):  # A file that a macro names is left to the driver.
            return inlined(source, options), (_FOLDER_OPTION.sub("", " ".join(options)),)
    return source, options


def stamp(source: str, options: Sequence[str]) -> str:
    """A digest of the included files as they are now, or "" if there is none."""
    texts = included(source, options).values()
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:20] if texts else ""


def inlined(source: str, options: Sequence[str]) -> str:
    """The source with the text of each file that it includes. One that is not found may be the compiler's own."""
    folders, guards = [*_folders(options), Path()], dict[Path, str]()

    def expand(text: str, open_files: tuple[Path, ...]) -> str:
        def replacement(directive: re.Match[str]) -> str:
            if directive["macro"]:
                raise ArgumentError(f"an export cannot follow #include {directive['macro']}; name the file itself")
            if directive["once"] and open_files:
                guards.setdefault(open_files[-1], f"CKW_INCLUDED_{len(guards)}")
                return ""
            home = [open_files[-1].parent if open_files else Path()] if directive["quoted"] else []
            path = next(_files(_named(directive), [*home, *folders]), None)
            if path is None:
                return directive[0]
            if path in open_files:  # Its guard would leave nothing of it.
                return ""
            body = expand(read(path), (*open_files, path))
            return f"#ifndef {guards[path]}\n#define {guards[path]}\n{body}\n#endif" if path in guards else f"{body}\n"

        return _DIRECTIVE.sub(replacement, text)

    return expand(source, ())
