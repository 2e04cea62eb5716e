// The Groups page and its dialog: which doors a group's members may open, and when.
import { requestJson } from "./api.js";
import {
  $,
  createBadge,
  createElement,
  createEmptyState,
  createHandler,
  createIcon,
  createItemText,
  createPill,
  requestConfirmation,
  setText,
  showToast,
} from "./dom.js";
import { emitEvent } from "./event-bus.js";
import { describeGroup, formatCount, isolateText } from "./formatting.js";
import { createRequestTracker } from "./timing.js";

// For each list of a definition, the checkbox that replaces it with null.
const UNRESTRICTED_CHECKBOXES = { doors: "all_doors", schedule: "always" };
const dialog = $("#group-dialog");
const form = $("#group-form");
const trackRequest = createRequestTracker();
let groupList, renderedJson;
let currentGroup; // the revision that the form is based on, or null for a new group

function createGroupItem(group) {
  const button = createElement(
    "button",
    { className: "list-item", onclick: () => showDialog(group) },
    createBadge("locked"),
    createItemText(group.name, group.needs_review ? "Admits nobody until it is saved again" : describeGroup(group)),
    group.needs_review
      ? createPill("Conflict", "error")
      : createPill(formatCount(group.member_count, "person", "people")),
    createIcon("next"),
  );
  return createElement("li", {}, button);
}

export async function showPage() {
  const isLatestRequest = trackRequest();
  const response = await requestJson("GET", "groups");
  if (!isLatestRequest() || JSON.stringify(response) === renderedJson) return;
  [groupList, renderedJson] = [response, JSON.stringify(response)];
  const { groups, is_enforced, ungrouped_count, door_name, time_zone } = groupList;
  const emptyText = `There is no group, so ${is_enforced ? "nobody" : "everybody who is enrolled"} may enter.`;
  $("#groups").replaceChildren(...(groups.length ? groups.map(createGroupItem) : [createEmptyState(emptyText)]));
  const nameText = door_name ? `is named ${isolateText(door_name)}` : "has no name";
  setText($("#groups-door"), `This door ${nameText}, and has ${time_zone ? `the time zone ${time_zone}` : "no time zone"}.`);
  const ungroupedText = `In no group, and denied at every door: ${formatCount(ungrouped_count, "person", "people")}.`;
  setText($("#groups-notice"), ungrouped_count ? ungroupedText : "");
}

export const refreshPage = showPage;

function updateListVisibility() {
  for (const [field, checkbox] of Object.entries(UNRESTRICTED_CHECKBOXES)) {
    const list = form.elements[field];
    list.disabled = list.closest("label").hidden = form.elements[checkbox].checked;
  }
}

function showDialog(group) {
  currentGroup = group;
  form.reset();
  $("[role=alert]", form).replaceChildren();
  $("#group-title").textContent = group?.name ?? "Add a group";
  $("#group-delete").hidden = !group;
  Object.assign(form.elements.name, { value: group?.name ?? "", readOnly: Boolean(group) });
  form.elements.includes_everybody.checked = group?.includes_everybody;
  for (const [field, checkbox] of Object.entries(UNRESTRICTED_CHECKBOXES)) {
    form.elements[field].value = group?.[field]?.join("\n") ?? "";
    form.elements[checkbox].checked = group?.[field] === null;
  }
  if (!group) form.elements.doors.value = groupList?.door_name ?? "";
  updateListVisibility();
  dialog.showModal();
}

function readDefinition() {
  const { name, includes_everybody } = form.elements;
  const definition = { name: name.value.trim(), includes_everybody: includes_everybody.checked };
  for (const [field, checkbox] of Object.entries(UNRESTRICTED_CHECKBOXES)) {
    const lines = form.elements[field].value.split("\n").filter((line) => line.trim());
    definition[field] = form.elements[checkbox].checked ? null : lines;
  }
  return definition;
}

form.onchange = updateListVisibility;

form.onsubmit = createHandler(async () => {
  const body = { ...readDefinition(), revision: currentGroup?.revision ?? null };
  if (!groupList?.is_enforced && !body.includes_everybody) {
    const text = "Once a group exists, people who are in no group are denied at every door.";
    if (!(await requestConfirmation("Require a group?", text, "Require a group"))) return;
  }
  await requestJson("PUT", "group", { body });
  dialog.close();
  showToast(`Saved ${isolateText(body.name)}.`);
});

$("#group-delete").onclick = createHandler(async () => {
  const { name } = currentGroup;
  const text =
    groupList.groups.length > 1
      ? "Its members lose the access that it gives them."
      : "This is the last group, so nobody can enter until another is added.";
  if (!(await requestConfirmation(`Delete ${isolateText(name)}?`, text, "Delete", "danger"))) return;
  await requestJson("DELETE", "group", { query: { name } });
  dialog.close();
  showToast(`Deleted ${isolateText(name)}.`);
});

$("#groups-add").onclick = () => showDialog(null);
dialog.addEventListener("close", () => emitEvent("gallery-changed"));
