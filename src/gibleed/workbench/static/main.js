// The entry point: draws the current step whenever the state changes, and keeps the state in step with the server.

import { renderActivity, renderAlert } from "./components/alerts.js";
import { renderLayout } from "./components/layout.js";
import { addFiles, createProject, findActiveRun, openRoute, refreshActiveRun, refreshProject } from "./core/actions.js";
import { patchChildren, preserveFocus } from "./core/dom.js";
import { translate } from "./core/messages.js";
import { parseRoute } from "./core/routes.js";
import { state, subscribe } from "./core/store.js";
import { hasPendingTasks } from "./core/tasks.js";

const POLL_INTERVAL_MS = 250;
const RECONNECT_INTERVAL_MS = 2000;

const app = document.getElementById("app");
let renderedScreen;

function renderPage() {
  const isBusy = hasPendingTasks();
  app.setAttribute("aria-busy", isBusy);
  preserveFocus(() => {
    patchChildren(document.getElementById("activity"), renderActivity());
    patchChildren(document.getElementById("alert"), renderAlert());
    if (!isBusy && state.route) patchChildren(app, renderLayout());
  });
  if (isBusy || !state.route) return;

  const { projectId, step, runId } = state.route;
  const screen = [projectId, step, runId].join("/");
  const heading = app.querySelector("h1");
  document.title = `${heading.textContent} · ${translate("title")}`;
  if (renderedScreen !== undefined && screen !== renderedScreen) {
    heading.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  renderedScreen = screen;
}

function handleNavigation() {
  for (const link of document.querySelectorAll(".language-link")) link.hash = location.hash;
  return openRoute(parseRoute(location.hash));
}

function handleDrop(event) {
  if (event.target.matches("[type=file]")) return;
  // The browser would otherwise leave the page to display the file.
  event.preventDefault();
  const files = [...event.dataTransfer.files];
  if (files.length && state.route?.step === "data") (state.project ? addFiles : createProject)(files);
}

async function pollServer() {
  const isOffline = state.alert?.key === "offline";
  if (isOffline) await (state.project ? refreshProject() : handleNavigation());
  else if (findActiveRun() && state.alert?.key !== "unauthorized") await refreshActiveRun();
  setTimeout(pollServer, isOffline ? RECONNECT_INTERVAL_MS : POLL_INTERVAL_MS);
}

subscribe(renderPage);
addEventListener("hashchange", handleNavigation);
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", handleDrop);
// Another tab may have changed the project.
document.addEventListener("visibilitychange", () => document.hidden || refreshProject());
handleNavigation().then(pollServer);
