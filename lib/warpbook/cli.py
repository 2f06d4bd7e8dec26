"""The `warpbook` command. Each command imports its own machinery, so that --help is quick."""

import contextlib
import signal
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from warpbook import __version__

SOURCE = "FILE[:NAME][:OPTION=VALUE]"
SOURCE_HELP = "NAME picks one of a file's arrays. The options are header=, columns=, decimal= and strict=."
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda or cuda:N.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@contextlib.contextmanager
def _errors_in_one_line(*others: type[Exception]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = (ValueError, OSError, MemoryError, *others)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **more: typer.echo(f"Warning: {message}", err=True)
            yield
    except BrokenPipeError:
        raise  # as under `| head`, which typer ends quietly
    except expected as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"warpbook {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Build and search vector indexes, and check and time GPU primitives beside their peers."""


@app.command()
def build(
    vectors: Annotated[str, Argument(metavar=SOURCE, help=SOURCE_HELP)],
    out: Annotated[Path, Option(metavar="INDEX", help="The file to write.")],
    ids: Annotated[
        str | None, Option(metavar="NAME", help="A column of FILE, or another file. By default, row numbers.")
    ] = None,
    attributes: Annotated[
        str | None, Option(metavar="NAMES", help="Columns of FILE to filter by, as a,b,c; or another table.")
    ] = None,
    metric: Annotated[
        str | None, Option(metavar="M", help="l2, inner_product or cosine. By default what FILE states, or l2.")
    ] = None,
    recall: Annotated[float, Option(metavar="R", help="The share of the true neighbours to find.")] = 0.95,
    k: Annotated[int, Option("-k", metavar="K", help="How many neighbours the recall is about.")] = 10,
    queries: Annotated[
        str | None, Option(metavar=SOURCE, help="Real queries to tune on. By default, rows of FILE stand for any.")
    ] = None,
    max_bytes: Annotated[float | None, Option(metavar="N", help="The most memory that the index may take.")] = None,
    max_host_bytes: Annotated[
        float | None, Option(metavar="N", help="The most that its full vectors may take beside that, on the host.")
    ] = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Build an index of a file's vectors, tuned to a recall, and save it."""
    with _errors_in_one_line(TypeError):
        from warpbook import commands

        typer.echo(
            commands.build(
                vectors, out, ids, attributes, metric, recall, k, queries, max_bytes, max_host_bytes, device, overwrite
            )
        )


@app.command()
def search(
    index: Annotated[Path, Argument(metavar="INDEX", help="A file from `warpbook build`, `save` or Faiss.")],
    queries: Annotated[str, Argument(metavar="QUERIES[:NAME][:OPTION=VALUE]", help=SOURCE_HELP)],
    k: Annotated[int, Option("-k", metavar="K", help="How many neighbours to find for each query.")] = 10,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A .parquet, .csv or .npz file. By default, CSV on standard output.")
    ] = None,
    nprobe: Annotated[int | None, Option(metavar="N", help="Lists to probe. By default, the index's own.")] = None,
    where: Annotated[str | None, Option(metavar="JSON", help="A condition on the attributes.")] = None,
    distinct: Annotated[bool, Option("--distinct", help="Give each id once, by its best vector.")] = False,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Find each query's nearest vectors in an index."""
    with _errors_in_one_line(TypeError):
        from warpbook import commands

        typer.echo(commands.search(index, queries, k, out, nprobe, where, distinct, device, overwrite), err=out is None)


@app.command()
def embed(
    out: Annotated[Path, Argument(metavar="FILE.npy")],
    model: Annotated[
        str, Option(metavar="NAME|DIR", help="A Hugging Face encoder.")
    ] = "sentence-transformers/all-MiniLM-L6-v2",
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Gives a row for each line. By default, the installed packages' text.")
    ] = None,
    rows: Annotated[int | None, Option(metavar="N", min=1, help="The most rows to make.")] = None,
    tokens: Annotated[
        int | None, Option(metavar="N", min=3, help="Cut each line there. By default, at the model's own length.")
    ] = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Make real embeddings to benchmark on, with `run --data`."""
    with _errors_in_one_line():
        from warpbook import commands

        typer.echo(commands.embed(out, model, text, rows, tokens, device, overwrite))


@app.command()
def run(
    notebooks: Annotated[
        list[str] | None, Argument(metavar="[NOTEBOOK]...", help="Names or .ipynb files. By default, all.")
    ] = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="smoke (the default on a CPU), standard (on a GPU), full or your own.")
    ] = None,
    param: Annotated[
        list[str] | None, Option("-p", "--param", metavar="NAME=VALUE", help="Set a parameter, as in -p k=1,10.")
    ] = None,
    data: Annotated[str | None, Option(metavar=SOURCE, help="Run on your own data.")] = None,
    device: Device = None,
    out: Annotated[str | None, Option(metavar="DIR", help="By default, a new folder under results/.")] = None,
    impl: Annotated[
        list[str] | None, Option(metavar="FILE.py:FUNCTION", help="Add your own implementation to one notebook.")
    ] = None,
    filter: Annotated[str, Option(metavar="REGEX", help="Run only the cases whose label matches.")] = "",
    trials: Annotated[str | None, Option(metavar="N", help="Take exactly this many samples of each row.")] = None,
    profile: Annotated[bool, Option("--profile", help="Add NVTX ranges and profiler brackets, for Nsight.")] = False,
    timeout: Annotated[float | None, Option(metavar="S", min=0, help="Fail a notebook after so many seconds.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the earlier run in --out.")] = False,
    update: Annotated[bool, Option("--update", help="Add to the run in --out, or replace these notebooks.")] = False,
) -> None:
    """Run notebooks and write their results and a report.

    Exits 1 if a notebook fails, or if an answer of ours or yours is wrong.
    """
    with _errors_in_one_line():
        from warpbook.bench.harness import parameters, runner
        from warpbook.bench.harness.session import Settings

        overrides = {}
        for assignment in param or []:
            name, equals, value = assignment.partition("=")
            if not equals:
                raise ValueError(f"-p {assignment} must read NAME=VALUE, as in -p k=10")
            overrides[name.strip()] = value
        flags = {"data": data, "device": device, "out": out, "trials": trials}
        overrides |= {name: value for name, value in flags.items() if value is not None}
        common = parameters.validate({name: overrides.pop(name) for name in parameters.COMMON if name in overrides}, {})
        settings = Settings(**common, filter=filter, impl=impl or [], profile=profile)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a `kill` also takes the kernel along
        passed = runner.run(
            notebooks or [], preset, overrides, settings, timeout=timeout, overwrite=overwrite, update=update
        )
    raise typer.Exit(0 if passed else 1)


@app.command()
def report(
    runs: Annotated[list[Path], Argument(metavar="DIR...", help="The folders of one or more runs.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="By default the run's folder, or for several a new one under results/.")
    ] = None,
    link_plots: Annotated[
        bool, Option("--link-plots", help="Make a smaller report.html, which needs the runs' plots beside it.")
    ] = False,
) -> None:
    """Write one report from one or more runs, side by side."""
    with _errors_in_one_line():
        from warpbook.bench.report.page import Report

        typer.echo(Report(runs).write(out, link_plots=link_plots))


@app.command()
def compare(
    old: Path,
    new: Path,
    threshold: Annotated[float, Option(min=0, help="The slowdown to allow; 0.1 is 10%.")] = 0.1,
) -> None:
    """Show each case's change between two runs.

    Exits 1 on a slowdown, a failed check or a lost case, and 2 if the runs are from different hardware.
    """
    with _errors_in_one_line():
        from warpbook.bench.harness.records import Results
        from warpbook.bench.report.compare import compare

        text, status = compare(Results.read(old), Results.read(new), threshold)
    typer.echo(text)
    raise typer.Exit(status)


@app.command()
def init(folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Copy the notebooks and params into a folder, to edit them."""
    with _errors_in_one_line():
        from warpbook.bench.harness import runner

        typer.echo(f"Copied {len(runner.init(folder))} files. `warpbook run` in {folder} runs them.")
