"""All that some functions can reach: helpers in any module, globals, closures, objects and the files they name.

Pickling hashers such as `datasets.fingerprint.Hasher` take a function of an importable module by its name alone,
so they miss an edit to it. Here code is followed through the live objects, and that hasher takes the arrays.
"""

import copyreg
import importlib
import importlib.util
import inspect
import io
import os
import random
import sys
import sysconfig
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path, PurePath
from types import (
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, Literal

from georeason.runs.bytecode import assignments, code_digest, uses
from georeason.runs.content import folder_content
from georeason.support.files import digest, file_digest

Origin = Literal["library", "python", "package", "user"]
# The library's parts that store, print, refuse or share out work, and the GPU's fast paths, which are held against
# their plain versions before use. An edit to them changes no result.
PLUMBING = (
    *("support.errors", "support.files", "support.progress", "support.distributed", "support.devices", "settings"),
    *("kernels.flash", "kernels.fused", "kernels.paged", "kernels.proofs", "engine.pool", "engine.pooled"),
    *("runs", "evaluation.tables", "train.callbacks.Report"),
)
FILE, VARIABLE, PACKAGE = "file ", "variable ", "package "  # how other entries than the library's code begin
_OPAQUE = {"eval", "exec", "globals", "__import__", "import_module"}  # what these reach is decided as they run
_STATELESS = (type(threading.Lock()), type(threading.RLock()), MemberDescriptorType, GetSetDescriptorType)
_ARRAYS = {"Tensor", "ndarray", "PreTrainedTokenizerBase"}


@dataclass(frozen=True)
class Reached:
    callables: list[str]  # a digest of each of the user's callables, with all of the user's that it reaches
    code: dict[str, str]  # by name: the library's functions and classes; the files and packages that the user's use
    unknown: list[str]  # what was reached and has no fingerprint


def reach(work: Iterable[Any], callables: Iterable[Any] = ()) -> Reached:
    """Of the library's `work`, only the code counts: a stage's inputs hold the values that it is given."""
    walk = _Walk()
    described = [walk.describe(value) for value in callables]
    walk.for_user = False
    for value in work:
        walk.code_of(value)
    return Reached(described, walk.finish(), sorted(walk.unknown))


class _Walk:
    def __init__(self) -> None:
        self.for_user = True  # whether the user's code led here
        self.code: dict[str, set[str]] = {}
        self.unknown: set[str] = set()
        self._waiting: list[tuple[str, Any]] = []
        self._entered: set[Any] = set()
        self._described: dict[Any, tuple[Any, str]] = {}  # with each value, so that its id is not used again

    def finish(self) -> dict[str, str]:
        while self._waiting:
            name, value = self._waiting.pop()
            described = self._class(value) if isinstance(value, type) else self._function(value)
            self.code.setdefault(name, set()).add(digest(described))
        return {name: digest(sorted(found))[:12] for name, found in sorted(self.code.items())}

    def code_of(self, value: Any) -> None:
        """Follow functions and classes, and take the class alone of any other value."""
        inner: Iterable[Any] = ()
        if isinstance(value, partial):
            inner = value.func, *value.args, *value.keywords.values()
        elif isinstance(value, MethodType):
            inner = value.__func__, value.__self__
        elif isinstance(value, FunctionType):
            inner = _closure(value).values() if value not in self._entered else ()
            self._definition(value)
        elif isinstance(value, list | tuple):
            inner = value[:1]
        else:
            self._definition(value if isinstance(value, type) else type(value))
        for part in inner:
            self.code_of(part)

    def describe(self, value: Any) -> str:
        if type(value) in (type(None), type(...), bool, int, float, complex, bytes):
            return repr(value)
        if type(value) is str or isinstance(value, PurePath):
            if not self.for_user:  # a path of the library's says where it is installed
                return repr(value if isinstance(value, str) else value.name)
            self._note_file(Path(value))
            return repr(str(value))
        if (key := (id(value), self.for_user)) not in self._described:
            self._described[key] = value, "itself"
            try:
                self._described[key] = value, digest(self._parts(value))
            except (TypeError, ValueError, RuntimeError, AttributeError):  # pickle's refusals, and too deep a nest
                if self.for_user:
                    self.unknown.add(f"a {type(value).__name__}")
        return self._described[key][1]

    def _each(self, values: Iterable[Any]) -> list[str]:
        return [self.describe(value) for value in values]

    def _named(self, values: Mapping[str, Any]) -> dict[str, str]:
        return {name: self.describe(values[name]) for name in sorted(values)}

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple):
            return kind.__name__, self._each(value)
        if kind in (set, frozenset):
            return "set", sorted(self._each(value))
        if kind in (dict, MappingProxyType):
            return "dict", self._each(value), self._each(value.values())
        if isinstance(value, ModuleType):
            return self._module(value, None)
        if isinstance(value, type):
            return self._definition(value)
        if isinstance(value, MethodType):
            return self._each((value.__func__, value.__self__))
        if isinstance(value, staticmethod | classmethod | property | cached_property):
            return self._each(getattr(value, name, None) for name in ("__func__", "fget", "fset", "func"))
        if hasattr(value, "__wrapped__") and self._origin_of(value) in ("python", "package"):  # a cache, no_grad
            return self._each((self._unwrapped(value), getattr(value, "registry", None)))
        if isinstance(value, FunctionType):
            closure = _closure(value)
            if hasattr(value, "__wrapped__") and self._origin_of(value) == "library":  # the rest is its cache
                closure = {name: inner for name, inner in closure.items() if _is_code(inner)}
            foreign = self._origin_of(value) in ("python", "package")  # torch notes a first call on the function
            attributes = {name: held for name, held in vars(value).items() if not (foreign and name.startswith("_"))}
            return self._definition(value), self._named(closure), self._named(attributes)
        if not self.for_user and self._origin_of(value) in ("package", "user"):
            return kind.__name__  # its state may be a cache; the line that made it counts in its place
        if kind.__module__ in ("typing", "types", "typing_extensions", "collections.abc") and hasattr(value, "__or__"):
            return repr(value)
        if _holds_no_input(value):
            return kind.__name__
        if _ARRAYS & {base.__name__ for base in kind.__mro__}:
            from datasets.fingerprint import Hasher

            return Hasher.hash(value)
        reducer = copyreg.dispatch_table.get(kind)
        state = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(state, str):  # it is known by this name
            return self._outside(getattr(value, "__module__", None) or kind.__module__, state)
        return self._each(state[:3]), [self._each(items or ()) for items in state[3:5]]

    def _unwrapped(self, value: Any) -> Any:
        """Without others' wrappers, whose number can grow: torch wraps an optimizer's step when one is first made."""
        return inspect.unwrap(value, stop=lambda inner: self._origin_of(inner) in ("library", "user"))

    def _definition(self, value: Any) -> Any:
        """The library's stands for its name here, and is entered in `code`. The user's is described in full."""
        origin, is_class = self._origin_of(value), isinstance(value, type)
        module = value.__module__ if is_class else value.__globals__.get("__name__", "")
        name = value.__qualname__ if is_class else value.__code__.co_qualname
        if origin == "library":
            name = f"{module.removeprefix('georeason.')}.{name}"
            if value not in self._entered and not any(f"{name}.".startswith(f"{part}.") for part in PLUMBING):
                self._entered.add(value)
                self._waiting.append((name, value))
            return name, name.endswith("<lambda>") and code_digest(value.__code__)
        if origin != "user":
            return self._outside(module, name)
        if not self.for_user and ("." in module or hasattr(sys.modules.get(module), "__path__")):
            return name, is_class or code_digest(value.__code__)  # torch, too, may lie outside site-packages
        before, self.for_user = self.for_user, True
        try:
            return self._class(value) if is_class else self._function(value)
        finally:
            self.for_user = before

    def _function(self, function: FunctionType) -> Any:
        used, space = uses(function.__code__), function.__globals__
        names = {name for name in used.globals & space.keys() if not name.startswith("__")}
        attributes = None if used.globals & {"getattr", "vars"} and self.for_user else used.attributes
        if self.for_user:
            self._note_what_is_named(function)
        else:  # the library's constants are in capitals; its other values are caches
            names = {name for name in names if name.isupper() or _is_code(space[name])}
        values = {name: space[name] for name in names} | self._imported(function)
        described = {
            name: self._module(value, attributes) if isinstance(value, ModuleType) else self.describe(value)
            for name, value in sorted(values.items())
        }
        if not self.for_user:
            described["lines"] = [assignments(function.__code__.co_filename).get(name) for name in sorted(names)]
        return code_digest(function.__code__), described, self._each((function.__defaults__, function.__kwdefaults__))

    def _class(self, kind: type) -> Any:
        fields = getattr(kind, "__dataclass_fields__", None) or getattr(kind, "__pydantic_fields__", {})
        defaults = [(name, field.default, field.default_factory) for name, field in fields.items()]
        members = {name: value for name, value in vars(kind).items() if self._was_written(kind, name, value)}
        return self._each(kind.__bases__), self._each(defaults), self._named(members)

    def _was_written(self, kind: type, name: str, member: Any) -> bool:
        """Not what `dataclass`, pydantic and their like add to a class, which differs between their versions."""
        function = getattr(member, "__func__", member)
        function = inspect.unwrap(function) if callable(function) else function
        if isinstance(function, FunctionType):
            generated = function.__code__.co_qualname.startswith(("__create_fn__", "<lambda>")) and name.endswith("__")
            return not generated and "__annotate" not in name and self._origin_of(function) in ("library", "user")
        return not name.endswith("_") and name != "_abc_impl" and name not in getattr(kind, "_fields", ())

    def _module(self, module: ModuleType, attributes: frozenset[str] | None, within: tuple[str, ...] = ()) -> Any:
        """Those of its members that the function names, or all if that cannot be told."""
        name, space = module.__name__, vars(module)
        origin = origin_of_module(name, space.get("__file__") or next(iter(space.get("__path__", ())), None))
        if origin in ("python", "package") or (origin == "user" and not self.for_user) or name in within:
            return self._outside(name, "")
        if name == "georeason":  # its public names load on first use, and its packages are there once imported
            space = {key: getattr(module, key) for key in module.__all__ if attributes is None or key in attributes}
            space |= {
                key: inner
                for key, inner in vars(module).items()
                if isinstance(inner, ModuleType) and key in (attributes or ())
            }
        chosen = {key: space[key] for key in sorted(space if attributes is None else attributes & space.keys())}
        return {
            key: self._module(value, attributes, (*within, name))
            if isinstance(value, ModuleType)
            else self.describe(value)
            for key, value in chosen.items()
            if not key.startswith("__") and (origin == "user" or key.isupper() or _is_code(value))
        }

    def _imported(self, function: FunctionType) -> dict[str, ModuleType]:
        """What it imports as it runs. Another's package is not imported for this."""
        used, modules = uses(function.__code__), {}
        for written in used.imports:
            with suppress(ImportError):  # an optional one
                name = importlib.util.resolve_name(written, function.__globals__.get("__package__"))
                top = name.partition(".")[0]
                spec = importlib.util.find_spec(top) if self.for_user else None
                if top == "georeason" or (spec and origin_of_module(top, spec.origin or ".") == "user"):
                    modules[f"import {name}"] = module = importlib.import_module(name)
                    for member in used.attributes if hasattr(module, "__path__") else ():
                        if not hasattr(module, member) and importlib.util.find_spec(f"{name}.{member}"):
                            importlib.import_module(f"{name}.{member}")
                elif spec:
                    self._outside(top, "")
        return modules

    def _outside(self, module: str, name: str) -> str:
        """Python's or a package's. Their inner modules are renamed between versions."""
        top = module.partition(".")[0]
        if self.for_user and top not in sys.stdlib_module_names:
            with suppress(ValueError):  # it has no spec
                if (spec := importlib.util.find_spec(top)) and origin_of_module(top, spec.origin) == "package":
                    places = spec.submodule_search_locations or [str(spec.origin)]
                    self.code[PACKAGE + top] = {_package_digest(*places)}
        return f"{top.lstrip('_')} {name}"

    def _note_what_is_named(self, function: FunctionType) -> None:
        used = uses(function.__code__)
        for name in _OPAQUE & (used.globals | (used.attributes & {"import_module"})):
            self.unknown.add(f"what {function.__name__} gets from {name}")
        for text in used.strings:
            self._note_file(Path(text))
            self._note_file(Path(function.__code__.co_filename).parent / text)
            if {"environ", "getenv"} & (used.globals | used.attributes) and text.isidentifier():
                self.code[VARIABLE + text] = {digest(os.environ.get(text))}

    def _note_file(self, path: Path) -> None:
        with suppress(OSError, ValueError):  # most text is no path
            if path.is_file() and path.suffix != ".log":
                self.code[f"{FILE}{path}"] = {file_digest(path)}
            elif path.name and (path / "config.json").is_file():
                self.code[f"{FILE}{path}"] = {digest(folder_content(path))}

    @staticmethod
    def _origin_of(value: Any) -> Origin:
        if isinstance(value, FunctionType):
            return origin_of_module(value.__globals__.get("__name__", ""), value.__globals__.get("__file__"))
        module = (value if isinstance(value, type) else type(value)).__module__
        return origin_of_module(module, getattr(sys.modules.get(module), "__file__", None))


@cache
def origin_of_module(module: str, file: str | None) -> Origin:
    top = module.partition(".")[0]
    if top == "georeason":
        return "library"
    if top != "__main__" and file and {"site-packages", "dist-packages"} & {*Path(file).parts}:
        return "package"
    inside = file in (None, "built-in", "frozen") or str(file).startswith(sysconfig.get_path("stdlib"))
    if top in sys.stdlib_module_names and (inside or "lib-dynload" in str(file)):
        return "python"
    return "user" if file or top in ("", "__main__") or top not in sys.modules else _origin_of_top(top, module)


def _origin_of_top(top: str, module: str) -> Origin:
    """For a compiled part of a package, which has no file of its own."""
    return "user" if top == module else origin_of_module(top, getattr(sys.modules[top], "__file__", None))


@cache
def _package_digest(*places: str) -> str:
    """By content: a user's own package can be installed again under the same version."""
    files = (file for place in map(Path, places) for file in (place.rglob("*.py") if place.is_dir() else [place]))
    return digest(sorted(map(file_digest, files)))


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, ModuleType)


def _holds_no_input(value: Any) -> bool:
    """Locks, a log that is being written, and the generator behind `random`, which the trainer seeds."""
    if isinstance(value, io.IOBase):
        return value.closed or not value.readable()
    return isinstance(value, _STATELESS) or value is os.environ or value is getattr(random.random, "__self__", None)
