// The Health page, and the health indicators on the other pages.
import { pollJson, requestJson } from "./api.js";
import {
  $,
  createBadge,
  createElement,
  createEmptyState,
  createHandler,
  createItemText,
  createListItem,
  createPill,
  setText,
} from "./dom.js";
import { capitalizeText, formatCount, formatDate, formatDuration, formatTime } from "./formatting.js";
import { session } from "./session.js";

const OUTPUT_LABELS = {
  relay: "The lock's relay",
  osdp: "The access panel (OSDP)",
  mqtt: "The building's systems (MQTT)",
};
let personCount;

function renderIssues({ problems, warnings }) {
  const items = [
    ...problems.map((text) => createListItem(createBadge("alert", "error"), createItemText("Problem", text))),
    ...warnings.map((text) => createListItem(createBadge("alert", "warning"), createItemText("Needs attention", text))),
  ];
  const healthyItem = createListItem(
    createBadge("check", "success"),
    createItemText("Everything is working", "The camera is delivering images, and events are being recorded."),
  );
  $("#health-issues").replaceChildren(...(items.length ? items : [healthyItem]));
}

function renderMetrics({ backend, uptime_s: uptimeS, decision_ms: decisionLatencyMs }) {
  const metrics = {
    "People enrolled": personCount?.toLocaleString() ?? "…",
    "Running for": formatDuration(uptimeS),
    "Last decision": decisionLatencyMs === null ? "None yet" : `${Math.ceil(decisionLatencyMs)} ms`,
    "Runs on": backend === "onnxruntime" ? "CPU" : backend,
    "Door's clock": `${formatDate(session.local_time)}, ${formatTime(session.local_time, "short")}`,
    "Time zone": session.time_zone,
  };
  const createMetricCard = ([label, value]) =>
    createElement("div", { className: "card" }, createElement("dt", {}, label), createElement("dd", {}, value));
  $("#health-metrics").replaceChildren(...Object.entries(metrics).map(createMetricCard));
}

function renderOutputs({ outputs }) {
  const items = Object.entries(outputs)
    .filter(([name]) => name !== "stdout")
    .map(([name, errorMessage]) =>
      createListItem(
        createItemText(OUTPUT_LABELS[name] ?? capitalizeText(name), errorMessage),
        errorMessage ? createPill("Down", "error") : createPill("Working", "success"),
      ),
    );
  const emptyState = createEmptyState("No lock or access panel is set up, so decisions are only recorded.");
  $("#outputs").replaceChildren(...(items.length ? items : [emptyState]));
}

function createDoorPill({ is_online: isOnline, is_diverged: isDiverged, lag }, isConnected) {
  if (!isConnected) return createPill("Unknown");
  if (!isOnline) return createPill("Offline", "error");
  if (isDiverged) return createPill("Different records", "error");
  return lag ? createPill("Synchronizing", "warning") : createPill("Up to date", "success");
}

function renderSiteDoors({ sync }) {
  $("#site-doors").hidden = !sync;
  const items = (sync?.doors ?? []).map((door) => {
    const lastContact = `Last contact ${formatDate(door.last_contact)}, ${formatTime(door.last_contact)}`;
    const subtitle = door.lag ? `${lastContact} · ${formatCount(door.lag, "change")} behind` : lastContact;
    return createListItem(createItemText(door.name, subtitle), createDoorPill(door, sync.is_connected));
  });
  $("#site-doors ul").replaceChildren(...(items.length ? items : [createEmptyState("No door has reported yet.")]));
}

/** Replace the displayed health, which may no longer be true, with the error that prevents reading it. */
export function renderUnknownHealth(message) {
  $("#health-dot").className = "status-dot error";
  $("#health-banner").hidden = $("#enrollment-banner").hidden = true;
  const item = createListItem(createBadge("alert", "error"), createItemText("The door's state is unknown", message));
  $("#health-issues").replaceChildren(item);
  $("#health-metrics").replaceChildren();
  $("#outputs").replaceChildren(createEmptyState("Unknown."));
  $("#site-doors").hidden = true;
}

/** Fetch the health, and update the status dot, the banner and, if it is visible, the Health page. */
export async function updateHealth() {
  const health = await pollJson("health", { allowedStatus: 503 });
  // A response without details means that the token is invalid. This request then gets a 401 and signs the user out.
  if (!health.problems) return requestJson("GET", "session");
  const [problem] = health.problems;
  const [warning] = health.warnings;
  const severity = problem ? "error" : warning ? "warning" : "success";
  const isPageVisible = !$("#page-health").hidden;
  $("#health-dot").className = `status-dot ${severity}`;
  Object.assign($("#health-banner"), { className: `notice ${severity}`, hidden: isPageVisible });
  setText($("#health-banner"), problem ?? warning ?? "");
  $("#enrollment-banner").hidden = !health.enrolment_id || $("#enrollment-dialog").open;
  $("#enrollment-banner button").value = health.enrolment_id;
  if (!isPageVisible) return;
  renderIssues(health);
  renderMetrics(health);
  renderOutputs(health);
  renderSiteDoors(health);
}

export async function refreshPage() {
  personCount = (await requestJson("GET", "people", { query: { limit: 0 } })).total;
}

export async function showPage() {
  await refreshPage();
  await updateHealth();
}

$("#enrollment-banner button").onclick = createHandler(async ({ currentTarget }) => {
  await requestJson("DELETE", "enrolment", { query: { id: currentTarget.value }, allowedStatus: 404 });
  await updateHealth();
});
