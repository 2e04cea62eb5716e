// The person dialog: name, fingers, card number, validity dates, groups, suspension and removal. It also adds a person.
import { requestJson } from "./api.js";
import {
  $,
  createAvatar,
  createBadge,
  createElement,
  createEmptyState,
  createHandler,
  createIcon,
  createItemText,
  createListItem,
  createPill,
  requestConfirmation,
  showToast,
} from "./dom.js";
import { emitEvent } from "./event-bus.js";
import {
  capitalizeText,
  describeAccessStatus,
  formatDate,
  formatFieldValue,
  getFieldLabel,
  isolateText,
} from "./formatting.js";
import { discardGroupEdits, loadGroupNames, readEditedGroups, renderGroupPicker } from "./group-picker.js";
import { hasRole } from "./session.js";
import { askAboutSimilarPeople, findSimilarPeople } from "./similar-names.js";

const EDITABLE_FIELDS = ["name", "card", "valid_from", "valid_until"];
const dialog = $("#person-dialog");
const form = $("#person-form");
let currentPerson; // the revision that the form is based on, or null for a new person

const removeLeadingZeros = (digits) => digits.replace(/^0+(?=\d)/, "");

function readField(field) {
  const text = form.elements[field].value.trim();
  return (field === "card" ? removeLeadingZeros(text) : text) || null;
}

const isFieldEdited = (field) => readField(field) !== (currentPerson?.[field] ?? null);
const sendPersonRequest = (method, person, body) => requestJson(method, "person", { query: { id: person.id }, body });

function updateCardHint() {
  const hasLeadingZeros = /^0\d+$/.test(form.elements.card.value.trim());
  $("#person-card-hint").textContent = hasLeadingZeros
    ? `This is saved as ${readField("card")}, because a panel receives a number without leading zeros.`
    : "";
}

function createFingerItem({ id, label, enrolled: enrollmentTime }) {
  const removeFinger = createHandler(async () => {
    const person = currentPerson;
    const text = `This finger will no longer open the door for ${isolateText(person.name)}. This cannot be undone.`;
    if (!(await requestConfirmation(`Remove the ${label}?`, text, "Remove", "danger"))) return;
    await requestJson("DELETE", "finger", { query: { id: person.id, finger_id: id } });
    mergePerson(await sendPersonRequest("GET", person));
    $("#person-add").focus();
  });
  const removeButton = createElement(
    "button",
    { type: "button", className: "icon-button", ariaLabel: `Remove the ${label}`, onclick: removeFinger },
    createIcon("trash"),
  );
  removeButton.dataset.role = "administrator";
  const itemText = createItemText(capitalizeText(label), `Enrolled ${formatDate(enrollmentTime)}`);
  return createListItem(createBadge("finger"), itemText, removeButton);
}

function renderPerson(person) {
  currentPerson = person;
  for (const element of dialog.querySelectorAll("[data-existing-person]")) element.hidden = !person;
  $("#person-name").textContent = person?.name ?? "Add a person";
  renderGroupPicker(person);
  if (!person) return;
  $("#person-avatar").replaceChildren(createAvatar(person.name));
  $("#person-status").replaceChildren(createPill(...describeAccessStatus(person)));
  $("#person-fingers").replaceChildren(
    ...(person.fingers.length ? person.fingers.map(createFingerItem) : [createEmptyState("No finger is enrolled.")]),
  );
  $("#person-suspend").hidden = person.suspended;
  $("#person-resume").hidden = !person.suspended;
}

/** Show a newer revision, keep the user's unsaved edits, and list the fields that someone else has changed. */
function mergePerson(person) {
  if (person.id !== currentPerson?.id) return;
  const changedFields = EDITABLE_FIELDS.filter((field) => person[field] !== currentPerson[field]);
  for (const field of changedFields) {
    if (!isFieldEdited(field)) form.elements[field].value = person[field] ?? "";
  }
  renderPerson(person);
  if (!changedFields.length) return;
  const changes = changedFields.map(
    (field) => `${getFieldLabel(field)} is now ${formatFieldValue(field, person[field])}`,
  );
  $("#person-notice").textContent = `Someone else has changed this person: ${changes.join(", ")}.`;
}

/** Apply `changes` to the displayed revision. If that is stale, show the current one and throw. */
async function updatePerson(changes) {
  const person = currentPerson;
  try {
    return await sendPersonRequest("PATCH", person, { ...changes, revision: person.revision });
  } catch (error) {
    if (error.status !== 409) throw error;
    const latestPerson = await sendPersonRequest("GET", person);
    if (latestPerson.revision === person.revision) throw error;
    mergePerson(latestPerson);
    throw new Error("Nothing was saved, because this person was changed meanwhile; check the details, then try again.");
  }
}

function showDialog(person) {
  discardGroupEdits();
  renderPerson(person);
  for (const field of EDITABLE_FIELDS) {
    Object.assign(form.elements[field], { value: person?.[field] ?? "", readOnly: !hasRole("enroller") });
  }
  for (const notice of form.querySelectorAll(".notice")) notice.replaceChildren();
  updateCardHint();
  if (!dialog.open) dialog.showModal();
  (person ? $("#person-name") : form.elements.name).focus();
}

export async function openPersonDialog(id) {
  const [person] = await Promise.all([sendPersonRequest("GET", { id }), loadGroupNames()]);
  showDialog(person);
}

export const openNewPersonDialog = () => loadGroupNames().then(() => showDialog(null));

form.elements.card.oninput = updateCardHint;

form.onsubmit = createHandler(async () => {
  const person = currentPerson;
  const isStillShown = () => dialog.open && currentPerson?.id === person?.id;
  const changes = Object.fromEntries(EDITABLE_FIELDS.filter(isFieldEdited).map((field) => [field, readField(field)]));
  const groups = readEditedGroups();
  if (groups) changes.groups = groups;
  if (!readField("name")) throw new Error("The name is empty; enter it.");
  const similarPeople = changes.name ? await findSimilarPeople(changes.name, person?.id) : [];
  if (similarPeople.length && isStillShown()) {
    const choices = [{ label: "Different person", value: true }];
    if (!(await askAboutSimilarPeople(similarPeople, "Is this a different person?", choices))) return;
    changes.allow_similar_name = true;
  }
  if (!isStillShown()) return;
  const savedPerson = await (person ? updatePerson(changes) : requestJson("POST", "people", { body: changes }));
  showToast(`Saved ${isolateText(savedPerson.name)}${changes.card ? `, with card ${savedPerson.card}` : ""}.`);
  emitEvent("gallery-changed");
  if (!isStillShown()) return;
  if (person) dialog.close();
  else showDialog(savedPerson);
});

// A suspension sends no revision, because it is safe whatever else has changed.
$("#person-suspend").onclick = createHandler(async () => {
  mergePerson(await sendPersonRequest("PATCH", currentPerson, { suspended: true }));
  $("#person-name").focus();
});

$("#person-resume").onclick = createHandler(async () => {
  const title = `Restore access for ${isolateText(currentPerson.name)}?`;
  if (!(await requestConfirmation(title, "Their fingers will open the door again.", "Restore access"))) return;
  mergePerson(await updatePerson({ suspended: false }));
  $("#person-name").focus();
});

$("#person-remove").onclick = createHandler(async () => {
  const person = currentPerson;
  const text =
    "Their fingers are erased, and this cannot be undone. To keep them out for a while, suspend them instead.";
  if (!(await requestConfirmation(`Remove ${isolateText(person.name)}?`, text, "Remove", "danger"))) return;
  await sendPersonRequest("DELETE", person);
  if (currentPerson?.id === person.id) dialog.close();
  showToast(`Removed ${isolateText(person.name)}.`);
});

for (const [selector, eventType] of [
  ["#person-add", "add-finger"],
  ["#person-events", "show-events"],
]) {
  $(selector).onclick = () => {
    dialog.close();
    emitEvent(eventType, currentPerson);
  };
}
dialog.addEventListener("close", () => emitEvent("gallery-changed"));
