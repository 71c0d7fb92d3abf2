// The operations that read or change the server's state.

import { ApiError, sendRequest } from "./api.js";
import { translate } from "./messages.js";
import { buildLink, buildProjectLink } from "./routes.js";
import { announce, createProjectState, state, updateState } from "./store.js";
import { buildAlert, enqueueTask, hasPendingTasks } from "./tasks.js";

export const PREVIEW_ROW_COUNT = 20;
const SIMULATION = { bleed: "upper", patients: 1200, sites: 3, seed: 1 };

const getProjectPath = (projectId = state.project.id) => `projects/${projectId}`;
export const findActiveRun = () => state.project?.runs.find((run) => run.status === "running");

async function fetchPreview(tableIndex, offset) {
  const path = `${getProjectPath()}/tables/${tableIndex}/rows?offset=${offset}&limit=${PREVIEW_ROW_COUNT}`;
  state.preview = { tableIndex, offset, ...(await sendRequest("GET", path)) };
}

// Has the server start the next run's process early. The run reports any failure, so none is reported here.
const prepareRun = () => sendRequest("POST", `${getProjectPath()}/runs/prepare`).catch(() => {});

// Loads what `route` displays.
export function openRoute(route) {
  return enqueueTask("loading", async () => {
    state.dictionary ??= await sendRequest("GET", "dictionary");
    if (route.projectId !== state.project?.id) Object.assign(state, createProjectState());
    state.route = route;
    if (!route.projectId) {
      state.projects = (await sendRequest("GET", "projects")).projects;
      return;
    }
    state.project ??= await sendRequest("GET", getProjectPath(route.projectId));
    if (route.step === "data" && state.project.tables.length) await fetchPreview(0, 0);
    if (route.step === "model") prepareRun();
  });
}

export const loadPreview = (tableIndex, offset) => enqueueTask("loading", () => fetchPreview(tableIndex, offset));

// Runs the background request `fetchProject`, and displays its result unless the user has acted in the meantime.
async function syncProject(fetchProject) {
  const previousProject = state.project;
  if (!previousProject || hasPendingTasks()) return;
  try {
    const project = await fetchProject();
    if (state.project !== previousProject || hasPendingTasks()) return;
    updateState({ project, alert: state.alert?.key === "offline" ? null : state.alert });
  } catch (error) {
    updateState({ alert: buildAlert(error) });
  }
}

export const refreshProject = () => syncProject(() => sendRequest("GET", getProjectPath()));

export function refreshActiveRun() {
  return syncProject(async () => {
    const { project } = state;
    const run = await sendRequest("GET", `${getProjectPath()}/runs/${findActiveRun().id}`);
    if (run.status !== "running") announce(translate(`run.status.${run.status}`));
    return { ...project, runs: project.runs.map((other) => (other.id === run.id ? run : other)) };
  });
}

// Sends `body` with the project's revision. After a conflict with another tab, loads that tab's changes.
async function sendWithRevision(method, path, body) {
  try {
    return await sendRequest(method, `${getProjectPath()}/${path}`, { revision: state.project.revision, ...body });
  } catch (error) {
    if (error.status === 409) state.project = await sendRequest("GET", getProjectPath());
    throw error;
  }
}

// Applies `edits`: a list of `{path, value}`, or a function that returns one from the state after earlier edits.
export function editStudy(edits, dismissedQuestionIds = []) {
  return enqueueTask("saving", async () => {
    const body = { edits: typeof edits === "function" ? edits() : edits, dismiss: dismissedQuestionIds };
    state.project = await sendWithRevision("PATCH", "study", body);
    const errorCount = state.project.findings.filter((finding) => finding.severity === "stop").length;
    announce(translate("saved", { errors: errorCount, questions: state.project.questions.length }));
  });
}

export const setStudyValue = (path, value) => editStudy([{ path, value }]);

async function uploadFile(projectId, file) {
  if (file.size > state.dictionary.max_upload_bytes) throw new ApiError(413);
  return sendRequest("PUT", `${getProjectPath(projectId)}/files/${encodeURIComponent(file.name)}`, file);
}

// Uploads `files`, and proposes a study from them and the stored files `existingNames`.
async function importFiles(project, files, existingNames = []) {
  const names = new Set(existingNames);
  for (const file of files) names.add((await uploadFile(project.id, file)).name);
  return sendRequest("POST", `${getProjectPath(project.id)}/study`, { revision: project.revision, files: [...names] });
}

function showProject(project) {
  Object.assign(state, createProjectState(), { project });
  location.hash = buildProjectLink(project.id, "data");
}

export function createProject(files) {
  const task = async () => {
    const project = await sendRequest("POST", "projects", {
      name: files[0].name.replace(/(.)\.[^.]*$/, "$1").slice(0, 80),
    });
    try {
      showProject(await importFiles(project, files));
    } catch (error) {
      await sendRequest("DELETE", getProjectPath(project.id));
      throw error;
    }
  };
  return enqueueTask("reading", task, "unreadable");
}

export function createSimulatedProject() {
  return enqueueTask("simulating", async () => {
    showProject(
      await sendRequest("POST", "projects", { name: translate("start.simulated_name"), simulate: SIMULATION }),
    );
  });
}

export function addFiles(files) {
  if (state.project.study && !confirm(translate("data.confirm_add"))) return;
  const task = async () => {
    state.project = await importFiles(
      state.project,
      files,
      state.project.tables.map((table) => table.file),
    );
    await fetchPreview(0, 0);
  };
  enqueueTask("reading", task, "unreadable");
}

export function renameProject(name) {
  return enqueueTask("saving", async () => {
    state.project = await sendRequest("PATCH", getProjectPath(), { name });
  });
}

export function deleteProject(project) {
  if (!confirm(translate("start.confirm_delete", { name: project.name }))) return;
  enqueueTask("saving", async () => {
    await sendRequest("DELETE", getProjectPath(project.id));
    state.projects = state.projects.filter((other) => other !== project);
  });
}

// Starts a run of `kind`, and shows it. `buildOptions` returns the rest of the request, and may upload files first.
function enqueueRun(kind, buildOptions) {
  const task = async () => {
    const run = await sendWithRevision("POST", "runs", { kind, ...(await buildOptions()) });
    state.project = { ...state.project, runs: [run, ...state.project.runs] };
    location.hash = buildLink("results", run.id);
  };
  if (state.activity !== "starting") enqueueTask("starting", task, "not_started");
}

export const startRun = (kind, options = {}) => enqueueRun(kind, () => options);

export const startPrediction = (run, file) =>
  enqueueRun("predict", async () => ({
    model: { run: run.id },
    file: (await uploadFile(state.project.id, file)).name,
  }));

export function uploadModel(file) {
  const task = async () => {
    const { kind } = await uploadFile(state.project.id, file);
    if (kind !== "model") state.alert = { key: "not_a_model", errors: [] };
    state.project = await sendRequest("GET", getProjectPath());
  };
  return enqueueTask("reading", task, "unreadable");
}

function changeRun(method, path) {
  return enqueueTask("saving", async () => {
    await sendRequest(method, `${getProjectPath()}/runs/${path}`);
    state.project = await sendRequest("GET", getProjectPath());
  });
}

export const cancelRun = (run) => changeRun("POST", `${run.id}/cancel`);

export function deleteRun(run) {
  if (confirm(translate("run.confirm_delete"))) changeRun("DELETE", run.id);
}
