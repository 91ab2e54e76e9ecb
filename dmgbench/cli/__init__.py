"""The command-line interface. Each public module in this package defines one command, as `run_command`."""

import errno
import gc
import importlib
import io
import pkgutil
import signal
import sys
import warnings
from typing import Any

import click

from dmgbench.core.errors import BackupWarning, DmgbenchError
from dmgbench.core.hardware import GC_THRESHOLD
from dmgbench.report.tables.table import replace_control_characters

COMMAND_SECTIONS = {  # in the order of `--help`
    "Main commands": ("infer", "speed", "eval"),
    "Benchmark suite commands": ("run", "compare", "verify"),
    "Result commands": ("correct", "report", "fairness"),
    "Model and data commands": ("models", "download", "export", "quantise", "sample"),
    "Training commands": ("train", "adapt", "study"),
}


class LazyCommandGroup(click.Group):
    """Imports command modules on demand, lists them in sections, and reports expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return importlib.import_module(f"{__name__}.{name}").run_command if name in self.list_commands(ctx) else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, command_names in COMMAND_SECTIONS.items():
            commands_by_name = {name: command for name in command_names if (command := self.get_command(ctx, name))}
            with formatter.section(heading):
                formatter.write_dl(
                    [(name, command.get_short_help_str(formatter.width)) for name, command in commands_by_name.items()]
                )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DmgbenchError as error:
            raise _convert_to_click_error(error) from error
        except MemoryError as error:
            raise click.ClickException("Out of memory. Close other programs, or use smaller images.") from error
        except OSError as error:  # any write, including to stdout, can fail with ENOSPC or EACCES
            if error.errno == errno.EPIPE:  # click exits silently on a broken pipe
                raise
            raise _convert_to_click_error(error) from error


def _convert_to_click_error(error: Exception) -> click.ClickException:
    """Wrap `error`, replacing control characters: its message may quote text from a user's file."""
    return click.ClickException("\n".join(map(replace_control_characters, str(error).split("\n"))))


def _print_python_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {replace_control_characters(str(message))}", err=True)


@click.group("dmgbench", cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dmgbench")
def main() -> None:
    """Run, time and score satellite building-damage models."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # run the same cleanup as for Ctrl-C
    gc.set_threshold(GC_THRESHOLD)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # escape characters that the terminal cannot encode
    warnings.showwarning = _print_python_warning
    warnings.simplefilter("always", BackupWarning)
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's limit is above MAX_PIXELS
