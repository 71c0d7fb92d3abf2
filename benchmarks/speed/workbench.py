"""The workbench's response to each kind of edit, from the request to the redrawn page.

It uses Playwright and a Chromium on PATH. Without those, it times the HTTP request alone.
"""

import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec

import httpx
import numpy as np
import polars as pl
import psutil

import gibleed
from benchmarks.common.results import Table

# The first is also the first edit after the upload.
EDITS = {
    "Variable": {
        ("predictors", "albumin"): None,
        ("predictors", "total_protein"): {"column": "albumin", "unit": "g/L"},
    },
    "Unit": {("predictors", "creatinine", "unit"): "mg/dL"},
    "Role": {("predictors", "sbp"): None, ("describe", "sbp"): {"column": "sbp", "unit": "mmHg"}},
    "Outcome": {("outcomes", "rebleeding"): None},
    "Codes": {("predictors", "melaena", "missing"): ["9"]},
}
_TARGET_HEADERS = ("transfusion", "rebleeding", "intervention", "death", "red_cells", "plasma")
_SIMULATED_COLUMN_COUNT = 60
_TIME_EDIT_SCRIPT = """async (edits) => {
  const importModule = (name) => import(new URL(name, document.querySelector("script[type=module]").src));
  const { editStudy } = await importModule("core/actions.js");
  const { state } = await importModule("core/store.js");
  const start = performance.now();
  await editStudy(edits);
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  if (state.alert) throw new Error(JSON.stringify(state.alert));
  return (performance.now() - start) / 1000;
}"""


def generate_table(row_count, column_count):
    """Return simulated patients of three sites, with further columns of numbers and of yes and no."""
    frame = gibleed.simulate("upper", row_count).frame
    frame = frame.select(*frame.columns[:_SIMULATED_COLUMN_COUNT], *_TARGET_HEADERS)
    generator = np.random.default_rng(1)
    return frame.with_columns(
        pl.Series(f"x{index}", generator.lognormal(3, 0.5, row_count).round(1))
        if index % 3
        else pl.Series(f"x{index}", generator.choice(["yes", "no"], row_count))
        for index in range(column_count - frame.width)
    )


@contextmanager
def run_server(directory):
    """Yield the process of `gibleed app`, and its URL with the token."""
    arguments = [sys.executable, "-u", "-m", "gibleed", "app", "--no-browser", "--workspace", str(directory)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield psutil.Process(server.pid), server.stdout.readline().split()[-1]
        finally:
            server.terminate()


@contextmanager
def open_browser_page():
    """Yield a page in Chromium, or None if it is not installed."""
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not (executable and find_spec("playwright")):
        yield None
        return
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable).new_page()


def create_project(client, path):
    """Upload `path`, and return the URL of a project that uses every further column as a predictor."""
    project = client.post("api/projects", json={}).raise_for_status().json()
    url = f"api/projects/{project['id']}"
    client.put(f"{url}/files/{path.name}", content=path.read_bytes()).raise_for_status()
    body = {"revision": project["revision"], "files": [path.name], "bleed": "upper"}
    project = client.post(f"{url}/study", json=body).raise_for_status().json()
    edits = [
        {"path": ["predictors", header], "value": {"column": header, "type": column["inferred_kind"]}}
        for column in project["columns"]
        if (header := column["header"]).startswith("x") and not column["uses"]
    ]
    if edits:
        client.patch(f"{url}/study", json={"revision": project["revision"], "edits": edits}).raise_for_status()
    return url


def measure_edits(server, server_url, page, path):
    """Return the wall-clock seconds and the server's CPU seconds for each of EDITS."""
    base_url, _, token = server_url.partition("?token=")
    headers = {"Authorization": f"Bearer {token}"}
    with httpx.Client(base_url=base_url, headers=headers, timeout=600, trust_env=False) as client:
        url = create_project(client, path)
        if page:
            page.goto(server_url)
            page.goto(f"{page.url}#/{url.rpartition('/')[2]}/columns")
            page.wait_for_selector("#column-list", timeout=120_000)
        revision = client.get(url).json()["revision"]
        timings = []
        for values_by_path in EDITS.values():
            edits = [{"path": list(key_path), "value": value} for key_path, value in values_by_path.items()]
            start_cpu_seconds = sum(server.cpu_times()[:2])
            if page:
                seconds = page.evaluate(_TIME_EDIT_SCRIPT, edits)
            else:
                start = time.perf_counter()
                response = client.patch(f"{url}/study", json={"revision": revision, "edits": edits})
                revision = response.raise_for_status().json()["revision"]
                seconds = time.perf_counter() - start
            timings.append((seconds, sum(server.cpu_times()[:2]) - start_cpu_seconds))
    return timings


def run_benchmark(config):
    tables = config.select(
        [(5000, 80, "csv"), (5000, 80, "xlsx"), (50_000, 80, "csv"), (5000, 800, "csv")], [(200, 70, "csv")]
    )
    rows = []
    with run_server(config.temporary_directory / "workspace") as (server, server_url), open_browser_page() as page:
        for row_count, column_count, suffix in tables:
            frame = generate_table(row_count, column_count)
            path = config.temporary_directory / f"cohort.{suffix}"
            (frame.write_csv if suffix == "csv" else frame.write_excel)(path)
            seconds, cpu_seconds = zip(*measure_edits(server, server_url, page, path), strict=True)
            cells = [f"{value:.2f}" for value in (*seconds, max(cpu_seconds))]
            rows.append([f"{row_count:,} by {column_count}, {suffix}", *cells])
    header = [f"Seconds, {'in Chromium' if page else 'over HTTP'}", *EDITS, "Server CPU, at most"]
    return [Table("timings", header, rows)]
