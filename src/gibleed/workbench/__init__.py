"""The workbench: a local web application over the workflows. Start at `app.py`, then `server.py`.

`workspace.py` stores the projects. A project's choices are only in its study.toml, which `study_editing.py` changes and
`project_view.py` describes for the page. `runs.py` starts `job_process.py`, which executes `job.py`.
"""
