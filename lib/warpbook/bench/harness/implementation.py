"""One implementation in a suite, and its trial on one case: set up, checked, then timed."""

import ast
import contextlib
import inspect
import symtable
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib import util
from pathlib import Path
from typing import Any

from warpbook.bench.harness import arrays
from warpbook.bench.harness.cases import Skip, Work, Wrong, call_by_name
from warpbook.bench.harness.parameters import unknown
from warpbook.bench.harness.privacy import without_paths

_PACKAGES = {  # that bring each of the peers' modules
    **{name: name for name in ("torch", "triton", "flashlib", "transformers")},
    **dict.fromkeys(("pyclblast", "pyopencl"), "pyopencl pyclblast"),
    **dict.fromkeys(("dask", "distributed"), "'warpbook[dask]'"),
    "faiss": "faiss-cpu",
    "sklearn": "scikit-learn",
    "fbgemm_gpu": "fbgemm-gpu",
    "cuvs": "cuvs-cu13",
    "cuda.compute": "cuda-cccl",
}


@dataclass(frozen=True)
class Implementation:
    """The arguments of `Suite.add`."""

    name: str
    function: Callable[..., Any]
    peer: bool = False
    exact: bool = True
    setup: Callable[..., Any] | None = None
    reset: Callable[..., Any] | None = None
    result: Callable[..., Any] | None = None
    columns: Callable[..., Mapping[str, Any]] | Mapping[str, Any] | None = None
    when: Callable[..., bool] | None = None
    work: Callable[..., Work] | None = None
    arrays: str | None = None
    cpu: bool = False
    transfers: bool = False
    samples: int | None = None
    once: bool = False
    from_file: bool = False  # by --impl, and so the user's, whatever its name

    @property
    def role(self) -> str:
        return "peer" if self.peer else "ours" if self.name.startswith("warpbook") and not self.from_file else "user"


class Trial:
    """One implementation on one case, and the row that it gets."""

    def __init__(self, impl: Implementation, row: dict[str, Any], on_gpu: bool) -> None:
        self.impl, self.row = impl, row
        self.values: dict[str, Any] = {}  # what callbacks can ask for by name
        self.history: list[Any] = []  # the check's own notes on this row
        self.first_call_us = 0.0, 0.0  # until it was done, and until it returned
        self.distrusted = impl.role == "user"
        # Whether it gets the inputs' own memory, and nothing that was made of them beforehand.
        self.sees_changes = impl.setup is None and not (on_gpu and (impl.cpu or impl.arrays == "numpy"))
        self._arguments: tuple[Any, ...] = ()

    @property
    def ok(self) -> bool:
        return bool(self.row["status"] == "ok")

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Turns whatever goes wrong into this row's status, so that the run goes on."""
        try:
            yield
        except Exception as error:
            self.row.update(verdict(error, excusable=self.impl.peer))
            self.values, self._arguments = {}, ()

    def set_up(self, case: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
        impl = self.impl
        if impl.cpu:
            inputs = {name: arrays.to_numpy(value) for name, value in inputs.items()}
        if impl.arrays:
            inputs = {name: arrays.convert(value, impl.arrays) for name, value in inputs.items()}
        self.values = {"case": case, **case, **inputs}
        if impl.setup is None:
            self._arguments = tuple(value for name, value in inputs.items() if not name.startswith("_"))
        else:
            self._arguments = _as_arguments(call_by_name(impl.setup, self.values))

    def prepare(self) -> Callable[[], Any]:
        reset = self.impl.reset
        return partial(self.impl.function, *(_as_arguments(reset(*self._arguments)) if reset else self._arguments))

    def describe(self, output: Any, call: Any) -> None:
        """Adds the implementation's own columns to its row."""
        columns = self.impl.columns
        self.row.update((self._ask(columns, output, call) if callable(columns) else columns) or {})

    def result(self, output: Any, call: Any) -> Any:
        """What the check should see."""
        return output if self.impl.result is None else self._ask(self.impl.result, output, call)

    def _ask(self, callback: Callable[..., Any], output: Any, call: Any) -> Any:
        return call_by_name(callback, {**self.values, "output": output, "arguments": call.args})


def _as_arguments(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def one_line(error: object) -> str:
    return " ".join(without_paths(str(error)).split())[:300]


def verdict(error: Exception, *, excusable: bool) -> dict[str, str]:
    """The status and reason of a row that raised. A missing package or a lack of memory may be excusable."""
    if isinstance(error, Skip):
        return {"status": "skipped", "reason": one_line(error)}
    if isinstance(error, Wrong):
        return {"status": "wrong", "reason": one_line(error)}
    if excusable and isinstance(error, ModuleNotFoundError) and error.name:
        package = _PACKAGES.get(error.name) or _PACKAGES.get(error.name.partition(".")[0])
        return {
            "status": "skipped",
            "reason": f"{error.name} is not installed" + (f": pip install {package}" if package else ""),
        }
    if excusable and (isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"):
        return {"status": "skipped", "reason": f"out of memory: {one_line(error)}"}
    reason = f"{type(error).__name__}: {one_line(error)}"
    if package := _half_imported():
        reason = f"restart the kernel, since the import of {package} was interrupted ({reason})"
    return {"status": "failed", "reason": reason}


def _half_imported() -> str | None:
    """The package whose import the notebook's latest error, a Ctrl-C, cut short. PyTorch does not survive that."""
    error = getattr(sys, "last_value", None)
    if isinstance(error, KeyboardInterrupt):
        for frame, _ in traceback.walk_tb(error.__traceback__):
            name = str(frame.f_globals.get("__name__"))
            if frame.f_code.co_name == "<module>" and name != "__main__":
                return name.partition(".")[0]
    return None


def locate(spec: str) -> tuple[Path, str]:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError(f"--impl is {spec!r}; it must read FILE.py:FUNCTION")
    if not (path := Path(file).expanduser()).is_file():
        raise ValueError(f"--impl: there is no file {file!r}" + ("" if path.is_absolute() else f" in {Path.cwd()}"))
    with contextlib.suppress(SyntaxError):  # loading it gives that error its rows
        tree = ast.parse(path.read_bytes())
        names = symtable.symtable(ast.unparse(tree), file, "exec").get_identifiers()
        if name not in names and not any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree)):
            raise unknown("function", name, (node.name for node in tree.body if isinstance(node, ast.FunctionDef)))
    return path, name


@cache
def load(spec: str) -> Implementation:
    """The user's FILE.py:FUNCTION. If its first parameter is annotated as a Tensor, it gets tensors."""
    path, name = locate(spec)
    sys.path.append(str(path.resolve().parent))  # for the modules beside it
    module_spec = util.spec_from_file_location(f"warpbook_impl_{path.stem}", path)
    assert module_spec is not None and module_spec.loader is not None
    module = sys.modules[module_spec.name] = util.module_from_spec(module_spec)
    try:
        module_spec.loader.exec_module(module)
        if not callable(function := getattr(module, name, None)):
            raise unknown("function", name, (key for key, value in vars(module).items() if inspect.isfunction(value)))
    except Exception as error:
        return Implementation(name, partial(_raise, error), from_file=True)  # failed rows, beside the others' results
    first = next(iter(getattr(function, "__annotations__", {}).values()), "")
    return Implementation(name, function, arrays="torch" if "Tensor" in str(first) else None, from_file=True)


def _raise(error: Exception, *arguments: Any) -> None:
    raise error
