"""Runs one notebook through papermill, in a kernel that can be stopped at any moment."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from time import monotonic
from typing import Any

import nbformat
import papermill
import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from papermill.translators import PythonTranslator

from warpbook.bench.harness import privacy, records
from warpbook.bench.harness.implementation import one_line
from warpbook.bench.harness.session import SETTINGS_VARIABLE, Settings


class _Kernel(AsyncKernelManager):
    """This interpreter, whatever the user's own `python3` kernel is, on a socket of its own."""

    settings: Settings

    @property
    def kernel_spec(self) -> KernelSpec:
        arguments = ["-m", "ipykernel_launcher", "-f", "{connection_file}", "--HistoryManager.enabled=False"]
        return KernelSpec(argv=[sys.executable, *arguments], language="python")

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        environment = os.environ | {SETTINGS_VARIABLE: json.dumps(self.settings.model_dump())}
        environment.pop("MPLBACKEND", None)  # an inherited one would take pyplot's figures out of the notebook
        await super().start_kernel(**options, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def kill_tree(self) -> None:
        pid = getattr(self.provisioner, "pid", None)
        if pid is None:
            return
        with contextlib.suppress(psutil.Error):
            kernel = psutil.Process(pid)
            for process in [*kernel.children(recursive=True), kernel]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            kernel.wait(1)  # so that its GPU memory is free for the next one
        if hasattr(os, "killpg"):  # what a dead kernel orphaned is still in its group
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)


def execute(
    notebook: Any,
    target: Path,
    parameters: Mapping[str, Any],
    settings: Settings,
    timeout: float | None,
    on_progress: Callable[[str], None],
) -> str | None:
    """Saves the executed notebook, however far it got. Returns why it failed, in one line, or None."""
    parameters = json.loads(json.dumps(parameters, default=str))  # papermill would write a tuple as a string
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="warpbook-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        progress, executed = scratch / "progress", scratch / "executed.ipynb"
        progress.touch()
        kernel = _Kernel(connection_file=str(scratch / "kernel.json"), log=logging.getLogger("papermill"))
        if os.name == "posix" and len(os.fsencode(scratch)) < 90:  # the most that a socket's path may be
            kernel.transport, kernel.ip = "ipc", str(scratch / "k")
        kernel.settings = settings.model_copy(update={"progress_file": str(progress)})
        outcome: Future[str | None] = Future()
        thread = threading.Thread(
            target=lambda: outcome.set_result(_papermill(notebook, executed, parameters, kernel)), daemon=True
        )
        started = monotonic()
        try:
            thread.start()
            while thread.is_alive():
                if timeout is not None and monotonic() - started > timeout:
                    return f"passed the timeout of {timeout:g} s"
                on_progress(progress.read_text("utf-8", errors="replace"))
                thread.join(0.1)
            return outcome.result()
        finally:
            while thread.is_alive() and getattr(kernel.provisioner, "pid", None) is None:
                thread.join(0.02)  # a kernel that is about to start would outlive us
            kernel.kill_tree()
            _save(executed, target, parameters)


def _papermill(notebook: Any, executed: Path, parameters: Mapping[str, Any], kernel: _Kernel) -> str | None:
    try:
        options = {"kernel_name": "python3", "language": "python", "progress_bar": False}
        done = papermill.execute_notebook(notebook, executed, parameters, km=kernel, **options)
    except papermill.PapermillExecutionError as error:
        return f"{error.ename}: {one_line(error.evalue)}"
    except DeadKernelError:
        return "its kernel died"
    except Exception as error:
        return f"{type(error).__name__}: {one_line(error)}"
    if any(cell.metadata.papermill.get("status") != "completed" for cell in done.cells):
        return "exited before its last cell"
    return None


def _save(executed: Path, target: Path, parameters: Mapping[str, Any]) -> None:
    """Drops papermill's bookkeeping, and this machine's paths wherever they stand."""
    try:
        notebook = nbformat.reads(executed.read_text("utf-8"), 4)
    except (OSError, ValueError):  # stopped before, or in the middle of, papermill's first save
        return
    for key in ("input_path", "output_path"):
        notebook.metadata.papermill.pop(key, None)
    shown = privacy.published(parameters)
    notebook.metadata.papermill.parameters = shown
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)
        if "injected-parameters" in cell.metadata.get("tags", []):
            cell.source = PythonTranslator.codify(shown)
    notebook = nbformat.from_dict(privacy.without_paths(notebook))
    records.write_text(target, nbformat.writes(notebook) + "\n")
