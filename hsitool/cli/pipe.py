"""The pipe: paths on stdin and stdout, `!` for a failure, and exit codes."""

import functools
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from hsitool.cli import messages
from hsitool.errors import HsiError, Incomplete, UsageError
from hsitool.progress import log

if TYPE_CHECKING:
    from hsitool.formats.sources import Source

Job = Callable[[], object]


@dataclass
class _Stage:
    name: str = ""
    prints_paths: bool = False
    has_printed: bool = False
    has_failed: bool = False


_stage = _Stage()


def stage(command: Callable[..., None], *, prints_paths: bool) -> Callable[..., None]:
    """Wrap a command so that however it ends, the user and the next stage are told."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        global _stage
        _stage = _Stage(command.__name__.rstrip("_"), prints_paths)
        messages.install(f"hsitool {_stage.name}")
        signal.signal(signal.SIGTERM, _terminate)
        try:
            with _carrying_on():
                command(**arguments)
            sys.stdout.flush()
        except UsageError as error:
            _fail(str(error), tell_next=_stage.has_printed)
            raise typer.Exit(2) from None
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
            _fail("stopped, since the next command has closed the pipe. Finished outputs are kept.")
        except KeyboardInterrupt as interrupt:
            _fail("interrupted. Finished outputs are kept: run the same command to go on.")
            raise typer.Exit(128 + (interrupt.args or [signal.SIGINT])[0]) from None
        except Exception as bug:
            _fail(f"failed with a bug in hsitool ({type(bug).__name__}):")
            raise
        raise typer.Exit(int(_stage.has_failed))

    return run


def _terminate(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)


@contextmanager
def _carrying_on(place: str | None = None) -> Iterator[None]:
    """Report bad input, and go on."""
    try:
        yield
    except (UsageError, BrokenPipeError):
        raise
    except (HsiError, OSError, MemoryError) as error:
        if isinstance(error, Incomplete) and _stage.prints_paths:
            emit(error.path)
        text = f"out of memory. {error}" if isinstance(error, MemoryError) else str(error)
        if isinstance(error, OSError) and error.filename:
            text = f"{error.filename} cannot be used: {error.strerror}."
        _fail(f"{place}: {text}" if place else text)


def _fail(text: str, *, tell_next: bool = True) -> None:
    log.error(text)
    _stage.has_failed = True
    if tell_next and _stage.prints_paths:
        with suppress(BrokenPipeError):
            # A terminal has the message already.
            _print(f"! hsitool {_stage.name} failed" + ("" if sys.stdout.isatty() else f": {' '.join(text.split())}"))


def _print(line: str) -> None:
    sys.stdout.buffer.write(os.fsencode(line) + b"\n")
    sys.stdout.buffer.flush()
    _stage.has_printed = True


def emit(path: object) -> None:
    text = str(path)
    _print(f"./{text}" if text.startswith(("!", "-")) else text)


def _lines(arguments: list[str] | None) -> Iterator[str]:
    """The arguments, with stdin's lines, as they come, in place of a `-` or of none."""
    for argument in arguments or ["-"]:
        if argument != "-":
            yield f"./{argument}" if argument.startswith("!") else argument
            continue
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError("there is no input. Name one, or pipe paths in; see --help.")
        lines = filter(str.strip, (os.fsdecode(line).rstrip("\r\n") for line in sys.stdin.buffer))
        if (first := next(lines, None)) is None:
            raise HsiError("stdin is empty: the command before this one failed, was killed or found nothing.")
        yield first
        yield from lines


def _pass_on_failure(line: str) -> bool:
    if is_failure := line.startswith("!"):
        _stage.has_failed = True
        if _stage.prints_paths:
            _print(line)
    return is_failure


def gather(arguments: list[str] | None) -> list[str]:
    """Every input, for a command that needs them all."""
    lines = list(_lines(arguments))
    if failures := [line for line in lines if _pass_on_failure(line)]:
        raise HsiError(f"the study is not whole, since {failures[0][1:].strip()}")
    return lines


def each(
    arguments: list[str] | None, expand: Callable[[str], Iterable[tuple[str | None, Job]]], output: Path | None = None
) -> None:
    """Run the jobs that each input expands to, and print what they return. One that fails does not stop the others."""

    def jobs() -> Iterator[tuple[str | None, Job]]:
        for line in _lines(arguments):
            if not _pass_on_failure(line):
                with _carrying_on():
                    yield from expand(line)

    pending = list(jobs()) if output else jobs()
    if isinstance(pending, list) and len(pending) > 1:
        raise UsageError(f"-o names one output, but there are {len(pending)}. Use --out-dir.")
    for place, job in pending:
        with _carrying_on(place):
            if result := job():
                emit(result)


def source_jobs(path: str, work: Callable[["Source"], object], **reading: Any) -> list[tuple[str | None, Job]]:
    """A job for a cube, or for each row of a study table, with the row to blame."""
    from hsitool.formats.sources import sources

    found = sources(path, **reading)
    return [(source.row.place if source.row else None, functools.partial(work, source)) for source in found]


def check_is_model(path: str) -> None:
    """For a command whose inputs are models unless it is given --model."""
    from hsitool.stores.model import ModelStore
    from hsitool.stores.store import check_exists, peek

    check_exists(Path(path))
    if peek(Path(path)).get("kind") != ModelStore.kind:
        raise UsageError(f"{path} is not a model. Name the model with --model.")


def each_source(
    arguments: list[str] | None, work: Callable[["Source"], object], output: Path | None, **reading: Any
) -> None:
    each(arguments, lambda path: source_jobs(path, work, **reading), output)
