"""`warpbook run`: finds notebooks and params, validates everything, then runs them into one folder."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from time import monotonic
from typing import Any

import nbformat
import numpy as np
import psutil
from tqdm import tqdm

from warpbook.bench.harness import implementation, machine, parameters, privacy, records
from warpbook.bench.harness.data import VectorFile, load_vectors, sources_of
from warpbook.bench.harness.execution import execute
from warpbook.bench.harness.session import Settings
from warpbook.runtime.devices import Card, choose_card

REPORT = "report"
LOCK = ".running"
_ORDER = ("knn", "kmeans", "search", "ivfpq", "cluster", "quantize", "bags", "lower_bound", "gemm", "models")
# Inside the package in a wheel, and at the repository's root in an editable install.
PACKAGED = machine.PACKAGE if (machine.PACKAGE / "notebooks").is_dir() else machine.PACKAGE.parents[1]


@dataclass
class PlannedNotebook:
    """A notebook with the types of its parameters, and the values that it will run with."""

    path: Path
    document: Any
    declared: dict[str, Any]
    values: dict[str, Any]

    @property
    def name(self) -> str:
        return self.path.stem

    @classmethod
    def load(cls, path: Path, preset: str) -> PlannedNotebook:
        try:
            notebook = nbformat.reads(path.read_text("utf-8-sig"), 4)
        except Exception as error:
            raise ValueError(f"{path} is not a notebook: {implementation.one_line(error)}") from None
        cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
        sources = [cell.source for cell in cells]
        tagged = [number for number, cell in enumerate(cells) if "parameters" in cell.metadata.get("tags", [])]
        if not tagged:
            raise ValueError(f"{path} has no cell tagged `parameters`")
        declared = parameters.declared_in(sources[tagged[0]], sources[: tagged[0]])
        roots = [path.parent.parent, Path()] if not path.is_relative_to(PACKAGED) else [Path(), PACKAGED]
        file = next(filter(None, (_params_file(root, preset, path.stem) for root in roots)), None)
        values = parameters.read_file(file) if file else {}
        try:
            return cls(path, notebook, declared, parameters.validate(values, declared))
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None

    def check_data(self) -> None:
        """Refuses now the vectors that the notebook would refuse once it had started."""
        if (data := self.values.get("data")) and any("load_vectors" in cell.source for cell in self.document.cells):
            rows = self.values.get("rows")
            load_vectors(data, rows=max(rows, default=None) if isinstance(rows, list) else rows)


def _params_file(root: Path, preset: str, name: str) -> Path | None:
    return next(filter(Path.is_file, (root / "params" / preset / f"{name}.{end}" for end in ("yaml", "yml"))), None)


def _notebooks(root: Path) -> dict[str, Path]:
    found = {path.stem: path for folder in (root, root / "notebooks") for path in sorted(folder.glob("*.ipynb"))}
    return {name: found[name] for name in (*_ORDER, *found) if name in found}


def _find(names: Sequence[str], preset: str) -> list[Path]:
    presets = {path.name for root in (Path(), PACKAGED) for path in root.glob("params/*") if path.is_dir()}
    if preset not in presets:
        raise parameters.unknown("preset", preset, presets)
    if not names:
        for root in (Path(), PACKAGED):
            paths = _notebooks(root).items()
            if found := [path for name, path in paths if name != REPORT and _params_file(root, preset, name)]:
                return found
        raise ValueError(f"no notebook has a params file in params/{preset}")
    known, chosen = _notebooks(PACKAGED) | _notebooks(Path()), {}
    for name in names:
        path = (
            Path(name) if name.endswith(".ipynb") and Path(name).is_file() else known.get(name.removesuffix(".ipynb"))
        )
        if path is None:
            raise parameters.unknown("notebook", name, known)
        if path.stem == "run":
            raise ValueError(f"{path} needs another name: its results would replace run.json")
        chosen[path.stem] = path
    if list(chosen) == [REPORT]:
        raise ValueError("every run ends with the report; to make one from earlier runs, use `warpbook report DIR`")
    return [path for name, path in chosen.items() if name != REPORT]


def plan(names: Sequence[str], preset: str, overrides: dict[str, str]) -> list[PlannedNotebook]:
    """The notebooks to run, each with its validated parameters. An override goes to those that declare it."""
    notebooks = [PlannedNotebook.load(path, preset) for path in _find(names, preset)]
    if "data" in overrides:
        sources_of(overrides["data"])
    if "data" in overrides and not names:  # no file suits every notebook; unless told, it holds vectors
        notebooks = [
            notebook for notebook in notebooks if notebook.declared.get("data") in (VectorFile, VectorFile | None)
        ] or notebooks
    declared = {name for notebook in notebooks for name in notebook.declared}
    for name in overrides.keys() - declared:
        raise parameters.unknown("parameter", name, declared | set(parameters.COMMON))
    for notebook in notebooks:
        try:
            own = {name: value for name, value in overrides.items() if name in notebook.declared}
            notebook.values |= parameters.validate(own, notebook.declared)
            notebook.check_data()
        except ValueError as error:
            raise ValueError(f"{notebook.name}: {error}") from None
    return notebooks


@contextlib.contextmanager
def _claimed_folder(out: str | None, default_name: str) -> Iterator[Path]:
    """A folder that no other run writes into meanwhile."""
    if out is None:
        for folder in records.numbered(Path("results", default_name)):
            with contextlib.suppress(FileExistsError):
                folder.mkdir(parents=True)
                break
            if not folder.parent.is_dir():
                raise NotADirectoryError(f"{folder.parent} is not a folder; choose one with --out")
    else:
        folder = Path(out).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
    lock = folder / LOCK
    with contextlib.suppress(FileNotFoundError, ValueError):
        if not psutil.pid_exists(int(lock.read_text("utf-8"))):
            lock.unlink()
    try:
        with lock.open("x") as file:
            file.write(str(os.getpid()))
    except FileExistsError:
        raise ValueError(f"another run is writing into {folder}; if none is, delete {lock}") from None
    try:
        yield folder
    finally:
        lock.unlink(missing_ok=True)


def _require_same_run(folder: Path, card: Card | None, preset: str, options: dict[str, Any]) -> None:
    """run.json says these things once, for all its notebooks."""
    info = records.read_info(folder)
    now = {"preset": preset, "options": options, "source_hash": machine.software()["source_hash"]}
    now["hardware"] = card.name if card else machine.hardware(np)["name"]
    then = info | ({"hardware": info["hardware"]["name"]} if "hardware" in info else {})
    for key, value in now.items():
        if then.get(key, value) != value:
            raise ValueError(f"--update: the run in {folder} has the {key} {then[key]!r}, and this one {value!r}")


def _clear(folder: Path, notebooks: list[PlannedNotebook], keep_others: bool) -> None:
    """Deletes an earlier run's files, or only those of these notebooks, and nothing else."""

    def files_of(names: list[str]) -> set[Path]:
        files = {folder / f"{name}{suffix}" for name in names for suffix in (".ipynb", ".csv", ".json")}
        return files | {folder / name for name in ("report.ipynb", "report.html", "README.md", "headline.png")}

    earlier: set[Path] = set()
    names, kept = [notebook.name for notebook in notebooks], {}
    if (folder / "run.json").exists():
        entries = records.read_info(folder)["notebooks"]
        kept = {name: entries.pop(name) for name in list(entries) if keep_others and name not in names}
        plots = {folder / plot["file"] for entry in entries.values() for plot in entry.get("plots", [])}
        earlier = files_of(list(entries)) | plots | (set() if kept else {folder / "run.json"})
    for path in sorted(files_of(names) - earlier):
        if path.exists():
            raise ValueError(f"{path} is not from an earlier run, so it is left alone; choose another --out")
    for path in earlier:
        if path.resolve().is_relative_to(folder.resolve()):
            path.unlink(missing_ok=True)
    if kept:
        records.update_info(folder, notebooks=kept)


def run(
    names: Sequence[str],
    preset: str | None,
    overrides: dict[str, str],
    settings: Settings,
    *,
    timeout: float | None = None,
    overwrite: bool = False,
    update: bool = False,
) -> bool:
    """Whether every notebook ran to its end, with no wrong or failed row of ours or the user's."""
    if update and (overwrite or not settings.out):
        raise ValueError("--update needs --out, and goes without --overwrite")
    card = choose_card(settings.device)
    preset = preset or ("standard" if card else "smoke")
    notebooks = plan(names, preset, overrides)
    _check_settings(settings, notebooks)
    report = PlannedNotebook.load((_notebooks(PACKAGED) | _notebooks(Path()))[REPORT], preset)
    default_name = f"{datetime.now():%Y%m%d-%H%M%S}-{records.slug(card.name) if card else 'cpu'}-{preset}"
    options = settings.model_dump(include={"trials", "filter", "profile"}, exclude_defaults=True)
    with _claimed_folder(settings.out, default_name) as folder:
        if any(path.name != LOCK for path in folder.iterdir()):
            if update:
                _require_same_run(folder, card, preset, options)
            elif not overwrite:
                raise ValueError(f"{folder} is not empty; choose another --out, or pass --overwrite or --update")
            _clear(folder, notebooks, keep_others=update)
        print(f"Preset {preset} on {card.name if card else 'the CPU'}, into {folder}", flush=True)
        records.update_info(folder, preset=preset, options=options)
        passed = True
        with tqdm(
            total=len(notebooks) + 1, disable=None, leave=False, bar_format="{bar:12} {n}/{total} {elapsed} {desc}"
        ) as bar:
            for notebook in notebooks:
                passed &= _run_notebook(notebook, folder, settings, timeout, bar)
            if failure := _execute(report, folder, settings, None, bar):
                bar.write(f"report: FAILED: {failure} ({folder / 'report.ipynb'})")
        if passed and settings.filter and records.Results.read(folder).rows.empty:
            raise ValueError(
                f"--filter {settings.filter!r} matches no case; labels read like SUITE/NAME:VALUE/NAME:VALUE"
            )
        if not failure:
            print(f"Report: {folder / 'report.html'}")
        return passed and not failure


def _check_settings(settings: Settings, notebooks: list[PlannedNotebook]) -> None:
    try:
        re.compile(settings.filter)
    except re.error as error:
        raise ValueError(f"--filter {settings.filter!r} is not a regular expression: {error}") from None
    functions = [implementation.locate(spec)[1] for spec in settings.impl]
    if len(set(functions)) < len(functions):
        raise ValueError("--impl functions name their rows, so each needs a name of its own")
    if functions and len(notebooks) > 1:
        raise ValueError(f"--impl needs one notebook to join, as in `warpbook run {notebooks[0].name} --impl …`")


def _execute(
    notebook: PlannedNotebook, folder: Path, settings: Settings, timeout: float | None, bar: tqdm[Any]
) -> str | None:
    own = settings.model_copy(update={"notebook": notebook.name, "out": str(folder.resolve())})
    target = folder / f"{notebook.name}.ipynb"
    failure = execute(
        notebook.document,
        target,
        notebook.values,
        own,
        timeout,
        lambda case: bar.set_description_str(f"{notebook.name} {case}"),
    )
    bar.update()
    return failure


def _run_notebook(
    notebook: PlannedNotebook, folder: Path, settings: Settings, timeout: float | None, bar: tqdm[Any]
) -> bool:
    if settings.trials and "trials" in notebook.declared:
        notebook.values["trials"] = settings.trials
    records.update_info(folder, notebook.name, **privacy.described(notebook.values), failure="did not reach its end")
    started = monotonic()
    try:
        failure = _execute(notebook, folder, settings, timeout, bar)
    except KeyboardInterrupt:
        records.update_info(folder, notebook.name, failure="was interrupted")
        bar.write(
            f"Interrupted in {notebook.name}. For a report of what finished: warpbook report {folder}", sys.stderr
        )
        raise
    seconds = round(monotonic() - started, 1)
    records.update_info(folder, notebook.name, failure=failure, seconds=seconds)
    if failure:
        bar.write(f"{notebook.name}: FAILED: {failure} ({folder / notebook.path.name})")
        return False
    csv = folder / f"{notebook.name}.csv"
    table = records.read_csv(csv) if csv.exists() else records.table_of([])
    broken = table[records.is_broken(table)]
    counts = ", ".join(f"{count} {status}" for status, count in table["status"].value_counts().items())
    bar.write(f"{notebook.name}: {'FAILED: ' if len(broken) else ''}{counts or 'no rows'} in {seconds:g} s")
    for row in broken.drop_duplicates("impl").itertuples():
        bar.write(f"  {row.impl} {'is wrong' if row.status == 'wrong' else 'failed'} on {row.case}: {row.reason}")
    sys.stdout.flush()
    return broken.empty


def init(folder: Path) -> list[Path]:
    """Copies the packaged notebooks and params, unless that would replace a file."""
    sources = [*PACKAGED.glob("notebooks/*.ipynb"), *PACKAGED.glob("params/*/*")]
    targets = {folder / source.relative_to(PACKAGED): source for source in sources}
    if taken := [target for target in sorted(targets) if target.exists()]:
        raise ValueError(f"{taken[0]} exists already, so nothing was copied; choose another folder")
    for target, source in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    return list(targets)
