"""The entry point of the `gibleed` command, its list of subcommands, and its exit statuses."""

import errno
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from gibleed import __version__
from gibleed.cli import data_commands, deployment_commands, model_commands, pooling_commands
from gibleed.cli.encoding import configure_standard_streams
from gibleed.cli.terminal import INPUT_ERROR_EXIT_CODE, append_code
from gibleed.exceptions import InputError, describe_os_error
from gibleed.utils.process import configure_process

# In the order in which a study uses them. Each has a function of the same name in `gibleed`.
COMMANDS: dict[str, Callable[..., None]] = {
    "app": model_commands.run_app_command,
    "demo": model_commands.run_demo_command,
    "example": model_commands.run_example_command,
    "simulate": data_commands.run_simulate_command,
    "template": data_commands.run_template_command,
    "extract": data_commands.run_extract_command,
    "init": data_commands.run_init_command,
    "notes": data_commands.run_notes_command,
    "check": data_commands.run_check_command,
    "score": data_commands.run_score_command,
    "train": model_commands.run_train_command,
    "import-model": model_commands.run_import_model_command,
    "predict": deployment_commands.run_predict_command,
    "validate": model_commands.run_validate_command,
    "update": model_commands.run_update_command,
    "summarize": pooling_commands.run_summarize_command,
    "pool": pooling_commands.run_pool_command,
    "monitor": deployment_commands.run_monitor_command,
    "demand": deployment_commands.run_demand_command,
    "chart": model_commands.run_chart_command,
    "serve": deployment_commands.run_serve_command,
    "fhir": deployment_commands.run_fhir_command,
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog="Exit status: 0 success, 1 invalid input, 2 incorrect usage, 3 `monitor` found a current alarm.",
)
for _name, _function in COMMANDS.items():
    app.command(_name)(_function)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"gibleed {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Build, validate and serve models of acute gastrointestinal bleeding. Research software, not a medical device."""


def main() -> None:
    """Run the command, and report an InputError or a full disk without a traceback."""
    configure_process()
    configure_standard_streams()
    # SIGTERM unwinds the stack as Ctrl+C does, which stops workers and releases reservations.
    previous_handler = signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        app(prog_name="gibleed")
    except InputError as error:
        for problem, code in zip(error.problems, error.codes, strict=True):
            typer.echo(append_code(problem, code), err=True)
        sys.exit(INPUT_ERROR_EXIT_CODE)
    except OSError as error:
        # Output files report their own errors. This is standard output, or a library's cache.
        if error.errno != errno.ENOSPC:
            raise
        typer.echo(f"{error.filename or 'Standard output'}: cannot be written ({describe_os_error(error)}).", err=True)
        sys.exit(INPUT_ERROR_EXIT_CODE)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
