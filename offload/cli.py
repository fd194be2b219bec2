"""The `offload` command: its subcommands, and the one place where errors become an exit status."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

from offload.commands import advise, bench, plan, probe, run, serve
from offload.console import say
from probes.errors import DoesNotFitError, OffloadError, UsageError

VERSION = "0.1.0"  # a test keeps it equal to pyproject.toml's

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

# In the order that help lists them.
app.command()(run.run)
app.command()(serve.serve)
app.command()(plan.plan)
app.command()(advise.advise)
app.command()(probe.probe)
app.command()(bench.bench)


@app.callback(invoke_without_command=True)
def _offload(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Run a language model that is too big for your GPU, as fast as your machine allows."""
    if version:
        print(f"offload {VERSION}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


class _Notes(logging.Handler):
    """Shows the library's announcements and warnings on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"warning: {record.getMessage()}", style="yellow")
        else:
            say(record.getMessage())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, where the encoding is narrow
    sys.exit(exit_status(sys.argv[1:]))


def exit_status(arguments: list[str]) -> int:
    """Run one command line. 0: done, 1: failed, 2: wrong usage, 3: does not fit, 130: interrupted."""
    log, notes = logging.getLogger("offload"), _Notes()
    log.setLevel(logging.INFO)
    log.addHandler(notes)
    try:
        status = app(arguments, prog_name="offload", standalone_mode=False)
        sys.stdout.flush()  # so that a full disk or a closed pipe is met here, not at exit
        return status or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except BrokenPipeError:
        _drop_output()
        return 1
    except typer.TyperException as error:
        return _fail(f"{error.format_message()} (see --help)", error.exit_code)
    except OffloadError as error:
        status = 2 if isinstance(error, UsageError) else 3 if isinstance(error, DoesNotFitError) else 1
        return _fail(str(error), status)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except MemoryError:
        return _fail("ran out of RAM; close other programs, or set a lower limit with --ram", 1)
    finally:
        log.removeHandler(notes)


def _fail(message: str, status: int) -> int:
    try:
        sys.stdout.flush()
    except OSError:
        _drop_output()
    say("error: " + " ".join(message.splitlines()), style="red")
    return status


def _drop_output() -> None:
    """Python flushes standard output again at exit, and would report the same failure with a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
