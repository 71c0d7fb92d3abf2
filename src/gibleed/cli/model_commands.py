"""The commands that fit or evaluate a model: app, demo, example, train, import-model, validate, update, chart."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from gibleed.cli.terminal import show_progress


def run_app_command(
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 selects any free port.")] = 0,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address.")] = False,
    workspace: Annotated[
        Path | None, Option(help="The directory for files and results.  [default: ~/gibleed-workspace]")
    ] = None,
) -> None:
    """Open the workbench, to build a model in the browser."""
    from gibleed.workbench.app import app

    app(port=port, browser=not no_browser, workspace=workspace, announce=typer.echo)


def run_demo_command(
    context: typer.Context,
    output: Annotated[Path | None, Option("--output", "-o", help="The output directory.  [default: demo]")] = None,
) -> None:
    """Simulate three hospitals, and train a model on them."""
    _start_workers(context)
    from gibleed.cli.summaries import print_training_summary
    from gibleed.workflows.examples import demo

    with show_progress() as progress:
        run = demo(output, progress=progress)
    print_training_summary(run)


def run_example_command(
    context: typer.Context,
    paper: Annotated[
        Literal["chongqing", "shanxi", "london"], Argument(case_sensitive=False, help="The protocol to run.")
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The output directory.  [default: the paper's name]")
    ] = None,
) -> None:
    """Run a paper's protocol on a simulated cohort of its size."""
    _start_workers(context)
    from gibleed.cli.summaries import print_training_summary
    from gibleed.workflows.examples import example

    with show_progress() as progress:
        run = example(paper, output, progress=progress)
    print_training_summary(run)


def run_train_command(
    context: typer.Context,
    study: Annotated[Path, Argument(help="The study file.")],
    output: Annotated[Path | None, Option("--output", "-o", help="The output directory.  [default: run]")] = None,
) -> None:
    """Fit and validate a model, and write its report."""
    _start_workers(context)
    from gibleed.cli.summaries import print_training_summary
    from gibleed.utils.files import DefaultDirectory
    from gibleed.workflows.train import train

    with show_progress() as progress:
        run = train(study, output or DefaultDirectory("run"), progress=progress)
    print_training_summary(run)


def run_import_model_command(
    equation: Annotated[Path, Argument(help="An equation file.")],
    output: Annotated[Path, Option("--output", "-o", help="The model file to write.")] = Path("model.json"),
) -> None:
    """Make a model of a published equation."""
    from gibleed.model.equations.formatting import describe_import
    from gibleed.workflows.import_model import import_model

    typer.echo(describe_import(import_model(equation, output)))
    typer.echo(f"Wrote {output}. To validate it: gibleed validate {output} study.toml")


def run_validate_command(
    context: typer.Context,
    model: Annotated[Path, Argument(help="A model.json. Omit it to evaluate only the published scores.")],
    study: Annotated[Path | None, Argument(help="The study file of the external patients.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The output directory.  [default: validation]")
    ] = None,
) -> None:
    """Validate a saved model, or the published scores, externally."""
    _start_workers(context)
    from gibleed.cli.summaries import print_validation_summary
    from gibleed.utils.files import DefaultDirectory
    from gibleed.workflows.validate import validate

    with show_progress() as progress:
        run = validate(model, study, output or DefaultDirectory("validation"), progress=progress)
    print_validation_summary(run)


def run_update_command(
    context: typer.Context,
    model: Annotated[Path, Argument(help="A model.json, which is not modified.")],
    study: Annotated[Path, Argument(help="The study file of the new patients.")],
    output: Annotated[Path | None, Option("--output", "-o", help="The output directory.  [default: updated]")] = None,
) -> None:
    """Recalibrate a model for a new hospital or year."""
    _start_workers(context)
    from gibleed.cli.summaries import print_update_summary
    from gibleed.utils.files import DefaultDirectory
    from gibleed.workflows.update import update

    with show_progress() as progress:
        run = update(model, study, output or DefaultDirectory("updated"), progress=progress)
    print_update_summary(run)


def run_chart_command(
    context: typer.Context,
    study: Annotated[Path, Argument(help="The study file that the model is trained from.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The output directory.  [default: chart, chart-2, ...]")
    ] = None,
    outcome: Annotated[str | None, Option(help="The outcome to predict.  [default: the primary outcome]")] = None,
) -> None:
    """Derive and validate a printable one-page points chart."""
    if study.suffix == ".json":
        raise typer.BadParameter("a chart is derived and validated on patients, so give the study file, not the model.")
    _start_workers(context)
    from gibleed.cli.summaries import print_first_section
    from gibleed.utils.files import DefaultDirectory
    from gibleed.workflows.chart import chart

    with show_progress() as progress:
        result = chart(study, output or DefaultDirectory("chart"), outcome=outcome, progress=progress)
    print_first_section(result.report)
    if directory := result.output_directory:
        typer.echo(f"Chart to print: {directory / 'chart.html'}\nIts validation: {directory / 'chart-validation.html'}")


def _start_workers(context: typer.Context) -> None:
    """Start the workers before the libraries are imported, so that all processes import them at the same time."""
    from gibleed.utils.workers import stop_workers
    from gibleed.workflows.startup import start_run_workers

    start_run_workers()
    context.call_on_close(stop_workers)
