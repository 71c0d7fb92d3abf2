"""Help text, exit statuses and the printing of diagnostic codes."""

import subprocess
import sys

import polars as pl
import pytest

import gibleed
from gibleed.cli.app import COMMANDS
from gibleed.cli.terminal import append_code
from support.cohorts import make_cohort_frame, write_study


def test_help_lists_every_command_and_exit_status(run_cli):
    result = run_cli("--help")

    text = " ".join(result.stdout.split())
    assert result.exit_code == 0
    assert all(f"\n  {name} " in result.stdout for name in COMMANDS)
    assert "0 success, 1 invalid input, 2 incorrect usage, 3 `monitor`" in text
    assert "..." not in text.partition("Commands:")[2]


@pytest.mark.parametrize("command", COMMANDS)
def test_command_help_succeeds(run_cli, command):
    result = run_cli(command, "--help")
    assert result.exit_code == 0 and f"gibleed {command}" in result.stdout


def test_help_loads_no_numerical_library():
    libraries = "{'numpy', 'polars', 'pydantic', 'rich', 'loky', 'sklearn'}"
    code = (
        f"import atexit, sys; atexit.register(lambda: print(sorted({libraries} & set(sys.modules))));"
        "from gibleed.cli.app import main; main()"
    )
    output = subprocess.check_output([sys.executable, "-c", code, "--help"], text=True)
    assert output.splitlines()[-1] == "[]"


def test_version_prints_the_package_version(run_cli):
    assert run_cli("--version").stdout == f"gibleed {gibleed.__version__}\n"


def test_input_error_prints_its_code_and_exits_with_1(run_cli, tmp_path):
    result = run_cli("init", tmp_path / "absent.csv", "-o", tmp_path / "study.toml")
    assert result.exit_code == 1
    assert "absent.csv" in result.stderr and result.stderr.endswith(" [file.not_found]\n")


def test_incorrect_usage_exits_with_2(run_cli):
    assert run_cli("simulate", "--sites", "three").exit_code == 2


def test_append_code_dims_the_code():
    assert append_code("Text.", "file.empty") == "Text. \x1b[2m[file.empty]\x1b[0m"


def test_check_prints_every_diagnostic_with_its_code(run_cli, tmp_path):
    study = write_study(tmp_path, make_cohort_frame(100).with_columns(pl.col("Hb") * 10))
    diagnostics = gibleed.check(study).findings

    result = run_cli("check", study)

    assert result.exit_code == 1 and "[units.implausible_median]" in result.stderr
    assert {"stop", "warning", "note"} == {diagnostic.severity for diagnostic in diagnostics}
    for diagnostic in diagnostics:
        stream = result.stderr if diagnostic.severity == "stop" else result.stdout
        assert f"{diagnostic.message.split()[-1]} [{diagnostic.code}]\n" in stream
