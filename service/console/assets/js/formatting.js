// Converts API values to display text, in plain language for operators.

const DURATION_UNITS = [
  [86400, "day"],
  [3600, "hour"],
  [60, "minute"],
];

export const capitalizeText = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${count.toLocaleString()} ${count === 1 ? singular : plural}`;

/** Parse an ISO 8601 date or time as if it were UTC, so that formatting in UTC shows it as written. */
const parseWallClock = (isoText) => new Date(isoText.length > 10 ? `${isoText.slice(0, 19)}Z` : isoText);

// These format a date or a time of the door, with no conversion to the browser's time zone.
export const formatDate = (isoText, dateStyle = "medium") =>
  parseWallClock(isoText).toLocaleDateString([], { dateStyle, timeZone: "UTC" });
export const formatTime = (isoText, timeStyle = "medium") =>
  parseWallClock(isoText).toLocaleTimeString([], { timeStyle, timeZone: "UTC" });

/** Format a duration in its largest unit, rounded down. */
export function formatDuration(seconds) {
  const [unitSeconds, unitName] = DURATION_UNITS.find(([size]) => seconds >= size) ?? [1, "second"];
  return formatCount(Math.floor(seconds / unitSeconds), unitName);
}

/** Wrap text in Unicode bidirectional isolates, so that a right-to-left name does not reorder its sentence. */
export const isolateText = (text) => `\u2068${text}\u2069`;

// By the `reason` of an event.
export const REASON_LABELS = {
  unknown: "Finger not recognized",
  no_finger: "No finger in view",
  too_dark: "The image was too dark",
  too_bright: "The image was too bright",
  blurred: "The image was blurred",
  misplaced: "The finger was not placed straight",
  suspended: "Access is suspended",
  not_yet_valid: "Access has not begun",
  expired: "Access has ended",
  clock_unset: "The device's clock is not set",
  no_access_group: "No group gives access to this door",
  outside_schedule: "Outside the group's times",
  door_unconfigured: "The door's name or time zone is not set",
  not_authorized: "Denied by the application's rule",
  presentation_attack: "Suspected presentation attack",
  no_claim: "No card was presented",
  paused: "Too many failed attempts",
  fault: "The device had an error",
  replaced: "Replaced by a new enrollment",
  staff_list: "From a staff list",
  import: "Imported from another device",
};

// By the `event` of an event. `category` is the option of the Events page's filter that includes the type.
const EVENT_TYPES = {
  granted: { label: "Granted", icon: "check", severity: "success", category: "granted" },
  denied: { label: "Denied", icon: "close", severity: "error", category: "denied" },
  added: { label: "Added", icon: "plus", category: "changes" },
  enrolled: { label: "Enrolled", icon: "finger", category: "changes" },
  updated: { label: "Details changed", icon: "edit", category: "changes" },
  suspended: { label: "Suspended", icon: "locked", severity: "warning", category: "changes" },
  resumed: { label: "Access restored", icon: "unlocked", category: "changes" },
  removed: { label: "Removed", icon: "trash", category: "changes" },
  configured: { label: "Setting changed", icon: "edit", category: "changes" },
  restored: { label: "Backup restored", icon: "info", category: "changes" },
  unusable: { label: "Finger must be enrolled again", icon: "alert", severity: "warning", category: "errors" },
  undelivered: { label: "Grant not delivered", icon: "alert", severity: "error", category: "errors" },
  camera_lost: { label: "Camera lost", icon: "alert", severity: "error", category: "errors" },
  camera_back: { label: "Camera working again", icon: "check", category: "errors" },
  sensor_warning: { label: "Sensor needs attention", icon: "alert", severity: "warning", category: "errors" },
  sensor_clear: { label: "Sensor clear again", icon: "check", category: "errors" },
  log_lost: { label: "Earlier events are missing", icon: "alert", severity: "warning", category: "errors" },
  log_back: { label: "Log working again", icon: "check", category: "errors" },
  started: { label: "Service started", icon: "door" },
  stopped: { label: "Service stopped", icon: "door" },
  backed_up: { label: "Backup made", icon: "download" },
  rebuilt: { label: "Recognition updated", icon: "info" },
  signed_in: { label: "Signed in", icon: "user" },
  sign_in_refused: { label: "Wrong password", icon: "user", severity: "warning" },
  login_changed: { label: "Login changed", icon: "user", category: "changes" },
  password_reset: { label: "Password reset", icon: "user", category: "changes" },
  password_changed: { label: "Password changed", icon: "user" },
};

const UNDELIVERED_GRANT = { label: "Granted, but not delivered", icon: "alert", severity: "warning" };

/** Return the event types of the categories in a space-separated list. */
export const getEventTypes = (categories) =>
  Object.keys(EVENT_TYPES).filter((type) => categories.split(" ").includes(EVENT_TYPES[type].category));

const GROUP_KEY_PREFIX = "group/";
const ACTOR_LABELS = { command: "a command", api: "a program" };
const FIELD_LABELS = { valid_from: "first day", valid_until: "last day" };
export const getFieldLabel = (field) => FIELD_LABELS[field] ?? field.replaceAll("_", " ");

/** Format the value of a person's field. */
export function formatFieldValue(field, value) {
  if (value === null || value === "") return "none";
  return field.startsWith("valid_") ? formatDate(value) : isolateText(value);
}

/** Return a group's doors and schedule in one line. */
export function describeGroup({ doors, schedule, includes_everybody }) {
  const parts = [doors?.map(isolateText).join(", ") ?? "All doors", schedule?.join(", ") ?? "Always"];
  return [...parts, includes_everybody && "Everybody"].filter(Boolean).join(" · ");
}

/** Format a logged group definition. Conflicting definitions are not JSON, and stay as they are. */
function formatGroupValue(text) {
  try {
    return JSON.parse(text) ? describeGroup(JSON.parse(text)) : "none";
  } catch {
    return text;
  }
}

const isGroupChange = ({ event: type, detail }) => type === "configured" && detail?.startsWith(GROUP_KEY_PREFIX);

/** Format the old and the new value of an event. The detail of an "updated" event starts with the attribute. */
function formatChange({ event: type, detail, old_value: oldValue, new_value: newValue }) {
  if (!detail || (oldValue === null && newValue === null)) return detail;
  if (isGroupChange({ event: type, detail })) {
    const name = isolateText(detail.slice(GROUP_KEY_PREFIX.length));
    return `${name}: ${formatGroupValue(oldValue)} → ${formatGroupValue(newValue)}`;
  }
  if (type !== "updated") return `${isolateText(detail)}: ${oldValue ?? "none"} → ${newValue ?? "none"}`;
  const [field] = detail.split(" ");
  return `${getFieldLabel(field)}: ${formatFieldValue(field, oldValue)} → ${formatFieldValue(field, newValue)}`;
}

function formatActor(actor) {
  const [, kind, name] = actor.match(/^([^:]*):?(.*)$/s);
  if (kind === "login") return isolateText(name);
  return [ACTOR_LABELS[kind] ?? kind, name && `(${isolateText(name)})`].filter(Boolean).join(" ");
}

/** Return the {title, subtitle, icon, severity} of an event. An unknown type gets a label derived from its name. */
export function describeEvent(event) {
  const { event: type, person, finger, reason, actor } = event;
  const isUndelivered = reason === "undelivered";
  const {
    label = capitalizeText(type.replaceAll("_", " ")),
    icon = "info",
    severity,
    category,
  } = isUndelivered ? UNDELIVERED_GRANT : (EVENT_TYPES[type] ?? {});
  const subtitleParts = [
    person && label,
    finger,
    reason !== "match" && !isUndelivered && (REASON_LABELS[reason] ?? reason),
    formatChange(event),
    actor && (category === "changes" || type === "backed_up") && `by ${formatActor(actor)}`,
  ];
  const title = person ?? (isGroupChange(event) ? "Group changed" : label);
  return { title, subtitle: subtitleParts.filter(Boolean).join(" · "), icon, severity };
}

/** Return a person's fingers, card and groups in one line. */
export function describePerson({ fingers, card, groups }) {
  const fingerLabels = capitalizeText(fingers.map((finger) => finger.label).join(", "));
  return [fingerLabels, card && `Card ${card}`, groups.map(isolateText).join(", ")].filter(Boolean).join(" · ");
}

/** Return the [label, severity] of a person's current access status. */
export function describeAccessStatus({ refusal: denialReason, fingers, valid_from, valid_until }) {
  if (denialReason === "suspended") return ["Suspended", "error"];
  if (denialReason === "expired") return ["Ended", "error"];
  if (denialReason === "not_yet_valid") return [`From ${formatDate(valid_from)}`, "warning"];
  if (denialReason === "no_access_group") return ["No access here", "warning"];
  if (denialReason === "outside_schedule") return ["Not at this time", ""];
  if (denialReason === "door_unconfigured") return ["Door not set up", "warning"];
  if (denialReason) return ["Clock not set", "warning"];
  if (!fingers.length) return ["No finger", "warning"];
  return [valid_until ? `Until ${formatDate(valid_until)}` : "May enter", "success"];
}
