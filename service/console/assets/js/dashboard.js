// The Door page: the last decision, the recent events, and the demo controls.
import { requestJson } from "./api.js";
import {
  $,
  createAvatar,
  createBadge,
  createElement,
  createEmptyState,
  createHandler,
  createIcon,
  setText,
} from "./dom.js";
import { addListener } from "./event-bus.js";
import { createEventItem } from "./events.js";
import { REASON_LABELS, capitalizeText, isolateText } from "./formatting.js";
import { session } from "./session.js";

const DECISION_DISPLAY_DURATION_S = 4;
const RECENT_EVENT_COUNT = 7;
const DEMO_FINGER_COUNT = 6;
let lastDecisionTime;

/** Return [severity, icon, title, text]. No text says "open", because the service cannot sense the lock's state. */
function describeStatus(liveState) {
  const { isDisconnected, prompt, problem, decision, decision_age_s: decisionAgeS, enrolment: enrollment } = liveState;
  if (isDisconnected) return ["warning", "alert", "No connection", "The door may still be working."];
  if (prompt === "no_camera") return ["error", "alert", "Out of service", "The camera is down, so nobody can enter."];
  if (enrollment?.state === "capturing")
    return ["warning", "finger", "Enrolling", `Nobody can enter until ${isolateText(enrollment.name)} is done.`];
  if (decision && decisionAgeS < DECISION_DISPLAY_DURATION_S) {
    if (decision.event === "granted" && problem)
      return ["warning", "alert", "Granted, with a problem", `${isolateText(decision.person)} · ${problem}`];
    if (decision.event === "granted")
      return ["success", "unlocked", "Access granted", `${isolateText(decision.person)} · ${decision.finger}`];
    const reason = REASON_LABELS[decision.reason] ?? capitalizeText(decision.reason);
    return [
      "error",
      "close",
      "Access denied",
      decision.person ? `${isolateText(decision.person)} · ${reason}` : reason,
    ];
  }
  if (problem) return ["error", "alert", "Problem", problem];
  if (prompt === "wait") return ["warning", "clock", "Paused", "Too many failed attempts. It resumes automatically."];
  return ["", "locked", "Ready", "Waiting for a finger."];
}

addListener("live-state", (liveState) => {
  const [severity, iconName, title, text] = describeStatus(liveState);
  const card = $("#decision-status");
  if ($("strong", card).textContent !== title) $(".badge", card).replaceChildren(createIcon(iconName));
  card.className = `card ${severity}`.trim();
  setText($("strong", card), title);
  setText($("p", card), text);
  if (liveState.decision && liveState.decision.time !== lastDecisionTime) {
    lastDecisionTime = liveState.decision.time;
    refreshPage().catch(() => {});
  }
});

/** Create a button that presents the synthetic finger of `name`, or of an impostor if `name` is null. */
function createDemoButton(name) {
  return createElement(
    "button",
    { onclick: createHandler(() => requestJson("POST", "demo/present", { body: { name } })) },
    name ? createAvatar(name) : createBadge("user"),
    createElement("bdi", {}, name ?? "Unknown person"),
  );
}

export async function refreshPage() {
  const { events } = await requestJson("GET", "events", { query: { limit: RECENT_EVENT_COUNT } });
  const items = events.slice(0, RECENT_EVENT_COUNT).map((event) => createEventItem(event, { showDate: true }));
  $("#recent-events").replaceChildren(...(items.length ? items : [createEmptyState("Nothing yet.")]));
}

export async function showPage() {
  await refreshPage();
  $("#demo-controls").hidden = !session.is_demo;
  if (!session.is_demo) return;
  const { people } = await requestJson("GET", "people", { query: { limit: 500 } });
  const getLastEnrollmentTime = (person) => Math.max(...person.fingers.map((finger) => Date.parse(finger.enrolled)));
  const names = people
    .filter((person) => person.fingers.length)
    .sort((a, b) => getLastEnrollmentTime(a) - getLastEnrollmentTime(b))
    .slice(-DEMO_FINGER_COUNT)
    .map((person) => person.name);
  $("#demo-fingers").replaceChildren(...[...names, null].map(createDemoButton));
}
