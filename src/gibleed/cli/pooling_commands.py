"""The commands with which hospitals work together and share no rows: summarize and pool."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gibleed.cli.terminal import print_table, print_warnings, show_progress


def run_summarize_command(
    study: Annotated[Path, Argument(help="This hospital's study file.")],
    model: Annotated[Path | None, Option(help="For a second round, the model.json of the first.")] = None,
    site: Annotated[str | None, Option(help="The hospital's name.  [default: the output's name]")] = None,
    output: Annotated[Path, Option("--output", "-o", help="The summary file.")] = Path("site.json"),
) -> None:
    """Describe this hospital's patients in a file for `pool`."""
    from gibleed.workflows.summarize import summarize

    with show_progress() as progress:
        result = summarize(study, output, model=model, site=site, progress=progress)
    summary = result.summary
    print_warnings(result.findings)
    held_out_text = f", without {result.held_out_row_count:,} held out" if result.held_out_row_count else ""
    typer.echo(f"Summarized {summary.row_count:,} rows{held_out_text}, for round {summary.round}.")
    targets = {**summary.outcomes, **{str(name): product.any_dose for name, product in summary.products.items()}}
    rows = [
        (
            name,
            "withheld" if target.event_count is None else str(target.event_count),
            "yes" if target.numerators else "no",
        )
        for name, target in targets.items()
    ]
    print_table(("Target", "Events", "Tabulated by predictor"), rows)
    typer.echo(f"Summary: {result.path}\nHave it reviewed before it leaves: its `guide` says what it holds.")


def run_pool_command(
    files: Annotated[
        list[Path], Argument(help="Files from `summarize`; or directories or metrics.json files from `validate`.")
    ],
    output: Annotated[Path | None, Option("--output", "-o", help="The output directory.  [default: pooled]")] = None,
) -> None:
    """Combine hospitals' summaries, or their validations."""
    from gibleed.cli.summaries import print_first_section
    from gibleed.utils.files import DefaultDirectory
    from gibleed.workflows.pool import pool

    with show_progress() as progress:
        result = pool(files, output or DefaultDirectory("pooled"), progress=progress)
    print_first_section(result.report)
    if directory := result.output_directory:
        typer.echo(f"Report: {directory / 'report.html'}")
        if result.model:
            typer.echo(f"Model:  {directory / 'model.json'}")
