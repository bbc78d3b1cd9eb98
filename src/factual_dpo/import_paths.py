"""Code that is named as `package.module:name`: loading it, and a key that changes whenever that code does.

Loading runs the module. So a path may come from the command line or from a file that the user names, and never from
what a stored or downloaded folder says.
"""

import ast
import copy
import functools
import importlib
import importlib.util
import inspect
import re
import subprocess
import sys
import textwrap
import traceback
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from factual_dpo.errors import UserError, did_you_mean
from factual_dpo.store import content_key

_IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+")
_WHOLE_MODULE, _SCRIPT = "*", "__main__"
_NEVER_RUN = ("if __name__", "if TYPE_CHECKING")  # on import
_loaded: dict[str, str] = {}  # the text of each module, as this process has run it


def is_import_path(name: str) -> bool:
    return ":" in name


def load(path: str) -> Any:
    """The callable, as its files are now. They may lie in the working folder, or wherever Python finds them."""
    if not _IMPORT_PATH.fullmatch(path) or path.partition(":")[0].endswith(".py"):
        raise UserError(f"`{path}` is no import path. For the function `f` in my_code.py, write `my_code:f`.")
    module_name, _, name = path.partition(":")
    try:
        is_running = module_name == _SCRIPT or module_name.startswith(f"{__package__}.")
        module = importlib.import_module(module_name) if is_running else _import_afresh(path)
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}.")
        advice = f" Put its file in the working folder, {Path.cwd()}, or on $PYTHONPATH." if is_missing else ""
        raise UserError(f"Cannot import `{path}`: {describe_exception(error)}.{advice}") from None
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"`{path}`: {module_name} has no function `{name}`.{did_you_mean(name, vars(module))}")
    return function


def source_key(path: str) -> str:
    """Of the function or class, and of all that it uses in its own project: helpers, constants and imports.

    Another function in the same file does not count, so a study can grow without its finished runs changing.
    """
    function = load(path)
    try:
        sources = _live_sources(function) if path.startswith(f"{_SCRIPT}:") else _used_statements(path)
    except (OSError, TypeError):
        sources = []
    if not sources:
        raise UserError(f"`{path}` has no source to tell one version of it from another. Put it in a file.")
    return content_key(sorted(sources))


def require_importable_by_jobs(path: str) -> None:
    """Jobs are new processes in the working folder. They know nothing of this one's script, or of its `sys.path`."""
    top = path.partition(":")[0].partition(".")[0]
    if top == _SCRIPT or _found_by_a_new_process(top, Path.cwd()) != str(_file_of(top)):
        raise UserError(
            f"The processes that this starts could not import `{path}`. Put the function in a file in the working "
            f"folder, {Path.cwd()}, or on $PYTHONPATH."
        )


def describe_exception(error: BaseException) -> str:
    """Its kind, its message, and the line of the code that we called at which it arose."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames[1:] if "importlib" not in frame.filename and frame.filename != __file__]
    place = f" ({Path(own[0].filename).name}, line {own[0].lineno})" if own else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}{place}"


@functools.cache
def _found_by_a_new_process(top: str, folder: Path) -> str:
    script = "import importlib.util, sys; print(importlib.util.find_spec(sys.argv[1]).origin, end='')"
    return subprocess.run([sys.executable, "-c", script, top], cwd=folder, capture_output=True, text=True).stdout


def _import_afresh(path: str) -> ModuleType:
    """Python keeps a module as it first read it, and after an edit that would pass for the new source."""
    if "" not in sys.path:
        sys.path.append("")  # last, so that no file of the working folder hides a library
    importlib.invalidate_caches()
    root = path.partition(":")[0]
    texts = {module: _text_of(module) for module, _ in _used_statements(path)}
    if any(name in sys.modules and _may_be_edited(name, text) for name, text in texts.items()):
        for name in texts:  # bytecode counts as fresh if its source has kept its size and its second
            Path(importlib.util.cache_from_source(str(_file_of(name)))).unlink(missing_ok=True)
        # The user may hold the module and its packages. The rest is dropped, and they import it in its right order.
        held = sorted(name for name in texts if f"{root}.".startswith(f"{name}.") and name in sys.modules)
        for name in texts.keys() - held:
            package, _, child = name.rpartition(".")
            if sys.modules.pop(name, None) and package in sys.modules:
                vars(sys.modules[package]).pop(child, None)
        for name in held:
            importlib.reload(sys.modules[name])
    module = importlib.import_module(root)
    _loaded.update(texts)
    return module


def _may_be_edited(module: str, text: str) -> bool:
    if module in _loaded:
        return _loaded[module] != text
    return Path(str(_file_of(module))).stat().st_mtime > psutil.Process().create_time() - 1  # the user imported it


def _live_sources(function: Any) -> list[tuple[str, str]]:
    """A script's or a notebook's text also starts the run, and its cells come in any order. So follow the objects."""
    wanted, sources = [("", function)], {}
    for name, value in wanted:  # it grows
        if name in sources or inspect.ismodule(value):
            continue
        if not (inspect.isfunction(value := inspect.unwrap(value)) or inspect.isclass(value)):
            sources[name] = re.sub(r" at 0x\w+", "", repr(value))
        elif value.__module__ != _SCRIPT:
            is_own = _is_same_project(value.__module__, _SCRIPT)
            sources[name] = source_key(f"{value.__module__}:{value.__name__}") if is_own else value.__qualname__
        else:
            sources[name] = inspect.getsource(value)
            scope = vars(sys.modules[_SCRIPT])
            scope = scope | (dict(inspect.getclosurevars(value).nonlocals) if inspect.isfunction(value) else {})
            words = {
                node.id for node in ast.walk(ast.parse(textwrap.dedent(sources[name]))) if isinstance(node, ast.Name)
            }
            own = set(value.__code__.co_varnames) if inspect.isfunction(value) else set()
            wanted += [(word, scope[word]) for word in sorted(words - own) if word in scope]
    return list(sources.items())


def _used_statements(path: str) -> list[tuple[str, str]]:
    """Each top-level statement that the name depends on, with its module."""
    root, _, name = path.partition(":")
    wanted, used, seen = [(root, name)], {}, {(root, name)}
    statements = functools.cache(lambda module: _statements(module, _text_of(module)))
    is_followed = functools.cache(lambda module: _is_same_project(module, root))
    for module, name in wanted:  # it grows
        for number, (source, binds, uses) in enumerate(statements(module)):
            if (module, number) not in used and (not binds or name in binds or name == _WHOLE_MODULE):
                used[module, number] = module, source
                wanted += [use for use in dict.fromkeys(uses) if use not in seen and is_followed(use[0])]
                seen.update(uses)
    return list(used.values())


@functools.cache
def _statements(module: str, text: str) -> list[tuple[str, set[str], list[tuple[str, str]]]]:
    """Each one's source, the names that it binds and those that it uses. One that binds none always counts."""
    lines, found = text.split("\n"), []
    for node in ast.parse(text).body:
        decorators = getattr(node, "decorator_list", [])
        source = "\n".join(lines[min(each.lineno for each in (node, *decorators)) - 1 : node.end_lineno])
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = alias.asname or alias.name.partition(".")[0]
                alone = copy.copy(node)
                alone.names = [alias]
                found.append((ast.unparse(alone), {name} - {_WHOLE_MODULE}, list(_uses(alone, module))))
        elif not (source.startswith(_NEVER_RUN) or (isinstance(node, ast.Expr) and source[:1] in "'\"")):
            found.append((source, _bound_by(node), list(_uses(node, module))))
    return found


def _bound_by(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return set() if node.decorator_list else {node.name}  # a decorator may enter it in a table
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    names = [target.id for target in targets if isinstance(target, ast.Name)]
    return set(names) if len(names) == len(targets) else set()


def _uses(statement: ast.stmt, module: str) -> Iterator[tuple[str, str]]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            yield module, node.id
        elif isinstance(node, ast.Import):
            yield from ((alias.name, _WHOLE_MODULE) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            is_package = Path(_file_of(module) or "").stem == "__init__"
            package = module if is_package else module.rpartition(".")[0]
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield from ((origin, alias.name), (f"{origin}.{alias.name}", _WHOLE_MODULE))


def _is_same_project(module: str, root: str) -> bool:
    """Of the same package, or beside it in a folder that is not a place for libraries."""
    top, roots_top = module.partition(".")[0], root.partition(".")[0]
    return top == roots_top or (_home_of(top) == (home := _home_of(roots_top)) and not home.endswith("-packages"))


def _home_of(top: str) -> str:
    spec = PathFinder.find_spec(top) if top != _SCRIPT else None
    place = next(iter(spec.submodule_search_locations or ()), spec.origin) if spec else _file_of(top)
    return str(Path(place).resolve().parent if place else Path.cwd() if top == _SCRIPT else top)


def _file_of(module: str) -> str | None:
    """Found without running anything."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__file__", None)
    spec = None
    for name in module.split("."):
        spec = PathFinder.find_spec(name, list(spec.submodule_search_locations or ()) if spec else None)
        if spec is None:
            return None
    return spec.origin if spec else None


def _text_of(module: str) -> str:
    file = Path(_file_of(module) or "")
    return importlib.util.decode_source(file.read_bytes()) if file.suffix == ".py" and file.is_file() else ""
