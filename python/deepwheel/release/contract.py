"""Checks that our ops and fixes fit a DeepSpeed release, by reading its source, not running it."""

from __future__ import annotations

import ast
import functools
import re
import warnings
from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from ..runtime.compat.fixes import FIXES, Fix
from .archives import Files, inside

# A name that pybind11 exports. If a # follows, it is a stem, to which a macro appends each dtype.
_EXPORT = re.compile(rb'(?:\.def\w*\(|\.value\(|class_<[^;"]*?>\(\s*m,)\s*"(\w+)"(\s*#)?')
_SOURCE_PATH = re.compile(rb"['\"]((?:csrc|inference)/[\w/]+\.(?:cpp|cu))['\"]")
_TYPES = ("fp32", "fp16", "bf16")
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def _parsed(source: bytes) -> ast.AST:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # DeepSpeed's strings have invalid escapes.
        return ast.parse(source)


def _names(tree: ast.AST) -> set[str]:
    """Returns every name that the code defines, imports or uses."""
    values = (
        getattr(node, field, None)
        for node in ast.walk(tree)
        for field in ("id", "attr", "name", "module", "arg")
    )
    return {value for value in values if isinstance(value, str)}


def _members(tree: ast.AST) -> Iterator[str]:
    for owner in ast.walk(tree):
        if isinstance(owner, ast.ClassDef):
            for member in owner.body:
                if isinstance(member, _DEFINITIONS):
                    yield from (f"{owner.name}.{member.name}", f"*.{member.name}")


def _compiled_by(builder: bytes, builders: Files) -> list[bytes]:
    """Returns the source paths that an op builder compiles.

    A builder that lists none inherits those of the builders that it imports.
    """
    for name, folder in re.findall(rb"(\w+) = ['\"](csrc/[\w/]+)['\"]", builder):
        builder = builder.replace(b"{%b}" % name, folder)  # in f-strings
    imported = re.findall(rb"^from \.(\w+) import", builder, re.MULTILINE)
    bases = b"\n".join(builders.get(f"{name.decode()}.py", b"") for name in imported)
    return _SOURCE_PATH.findall(builder) or _SOURCE_PATH.findall(bases)


class Source:
    """A DeepSpeed sdist, searched for the functions that its ops export and its code calls."""

    def __init__(self, files: Files) -> None:
        self.files, self.package = files, inside(files, "deepspeed")
        self._names: dict[str, set[str]] = {}

    @functools.cached_property
    def words(self) -> set[str]:
        code = b"\n".join(data for name, data in self.package.items() if name.endswith(".py"))
        code = re.sub(rb"\n *#.*", b"", code)  # lines of comments
        return {word.decode() for word in set(re.findall(rb"\w+", code))}

    def names_in(self, path: str) -> set[str]:
        """Returns the names and class members in one file of the package."""
        if path not in self._names:  # Many fixes change the same few large files.
            tree = _parsed(self.package[path])
            self._names[path] = {*_names(tree), *_members(tree)}
        return self._names[path]

    def exports(self, op: str) -> set[tuple[str, bool]]:
        """Returns each name that the op's C++ and CUDA sources export, and whether it is a stem."""
        declaration = re.compile(rb"\bNAME\s*=\s*['\"]%b['\"]" % op.encode())
        builders = inside(self.package, "ops/op_builder")
        paths = {
            path.decode()
            for name, data in builders.items()
            if re.fullmatch(r"(cpu/)?\w+\.py", name) and declaration.search(data)
            for path in _compiled_by(data, builders)
        }
        everywhere = {**self.files, **self.package, **inside(self.package, "ops")}
        sources = (everywhere.get(path, b"") for path in paths)
        return {(name.decode(), bool(stem)) for s in sources for name, stem in _EXPORT.findall(s)}

    def calls(self, op: str) -> set[str]:
        """Returns the op's exports that DeepSpeed's Python code mentions."""
        names = {
            each
            for name, is_stem in self.exports(op)
            for each in ([name + suffix for suffix in _TYPES] if is_stem else [name])
        }
        return names & self.words


def functions_of(module: bytes) -> set[str]:
    """Returns the names that one of our op modules defines, including its classes' methods."""
    names = set()
    for node in ast.walk(_parsed(module)):
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            assigned = {name for target in node.targets for name in _names(target)}
            if assigned == {"_TYPED"}:
                names.update(f"{stem}_{each}" for stem in _names(node.value) for each in _TYPES)
            names |= assigned
    return names


def _missing_targets(fix: Fix, source: Source) -> list[str]:
    paths = [f"{name.replace('.', '/')}.py" for name in fix.inside_deepspeed.split()]
    if not (present := [path for path in paths if path in source.package]):
        return [fix.modules[0]]
    found = set().union(*map(source.names_in, present))
    return [
        target.lstrip("~")
        for target in fix.targets.split()
        if not (target[1:] in source.words if target[0] == "~" else target in found)
    ]


def breaches(version: str, sdist: Files, runtime: Files) -> list[str]:
    """Returns one message for each op and fix that does not fit the release."""
    source, found = Source(sdist), []
    ours = {
        name.removesuffix(".py"): data
        for name, data in inside(runtime, "ops").items()
        if re.fullmatch(r"[a-z_]+\.py", name)
    }
    for op, module in sorted(ours.items()):
        if lacking := source.calls(op) - functions_of(module):
            found.append(f"Our op {op} lacks {', '.join(sorted(lacking))}.")
    for fix in FIXES:
        if version in SpecifierSet(fix.releases) and (missing := _missing_targets(fix, source)):
            found.append(f"The fix {fix.name} does not find {', '.join(missing)}.")
    return found
