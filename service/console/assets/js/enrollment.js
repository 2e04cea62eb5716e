// The enrollment dialog. Its steps are the form, the capture, the confirmation and the result.
import { requestJson } from "./api.js";
import { $, createElement, createHandler, requestConfirmation, setText, showToast } from "./dom.js";
import { EnrollmentLease } from "./enrollment-lease.js";
import { addListener, emitEvent } from "./event-bus.js";
import { selectUnusedFinger } from "./finger-picker.js";
import { isolateText } from "./formatting.js";
import { setHeartbeatLease } from "./live.js";
import { openPersonDialog } from "./person.js";
import { hasRole, session } from "./session.js";
import { askAboutSimilarPeople, findSimilarPeople } from "./similar-names.js";

const MAX_FILE_COUNT = 10;
const MAX_UPLOAD_MB = 11; // stays under the server's limit of 16 MB after Base64 encoding
const dialog = $("#enrollment-dialog");
const form = $("#enrollment-form");
const fields = form.elements;
let selectedPerson; // the existing person who gets the finger
let enrolledPersonId;
let activeLease; // null between attempts. A response for any other lease is stale.

function showStep(stepId, title, errorMessage = "") {
  for (const id of ["form", "capture", "done"]) $(`#enrollment-${id}`).hidden = id !== stepId;
  $("#enrollment-title").textContent = title ?? (selectedPerson ? "Add a finger" : "Enroll a person");
  $("[role=alert]", form).textContent = errorMessage;
  // No button gets the focus, because a repeated Enter key would activate it.
  (stepId === "form" && !selectedPerson ? fields.name : $("#enrollment-title")).focus();
}

/** Open the dialog to add a finger to `person`, or to enroll a new person if it is omitted. */
export function openEnrollmentDialog(person) {
  selectedPerson = person;
  Object.assign(fields.name, { value: person?.name ?? "", readOnly: Boolean(person) });
  selectUnusedFinger(person?.fingers ?? []);
  if (!dialog.open) dialog.showModal();
  showStep("form");
}

/** Return the request that adds the finger to `person`, or null if the user declines to replace a finger. */
async function createRequestForPerson(person, finger) {
  const request = { person_id: person.id, finger };
  if (!person.fingers.some(({ label }) => label === finger)) return request;
  const title = `${isolateText(person.name)}'s ${finger} is already enrolled`;
  if (!hasRole("administrator")) throw new Error(`${title}; choose another finger, or ask an administrator.`);
  const isConfirmed = await requestConfirmation(title, `Continuing replaces their ${finger}.`, "Replace finger");
  return isConfirmed ? { ...request, replace: true } : null;
}

/** Return the request for the form, or null if the user cancels. People are never merged or duplicated unasked. */
async function createRequest(lease) {
  const name = fields.name.value;
  const finger = fields.finger.value;
  if (selectedPerson) {
    const person = await requestJson("GET", "person", { query: { id: selectedPerson.id } });
    return lease === activeLease && createRequestForPerson(person, finger);
  }
  const people = await findSimilarPeople(name);
  if (lease !== activeLease) return null;
  if (!people.length) return { name, finger };
  const isExactName = people.some((person) => person.name === name.trim().normalize());
  const choices = people.length === 1 ? [{ label: "Same person", value: people[0] }] : [];
  if (!isExactName) choices.push({ label: "Different person", value: "new" });
  const question = [
    people.length === 1 ? "Is this the same person?" : "To add a finger to one of them, open them on the People page.",
    isExactName ? "For someone else with this name, use “Add a person” on the People page." : "",
  ];
  const choice = await askAboutSimilarPeople(people, question.join(" "), choices);
  if (choice === "new") return { name, finger, allow_similar_name: true };
  return choice && createRequestForPerson(choice, finger);
}

function releaseLease() {
  const lease = activeLease;
  activeLease = null;
  setHeartbeatLease(null);
  return lease;
}

/** End this dialog's attempt. If its confirmation reached the server first, report that the finger was stored. */
async function cancelEnrollment() {
  const enrollment = await releaseLease()?.cancel();
  emitEvent("gallery-changed");
  if (enrollment?.state !== "done") return;
  showToast(`${isolateText(enrollment.name)}'s ${enrollment.finger} was already saved.`);
}

/** Call `sendRequests(lease, request)` under a new lease, which is canceled on failure. */
async function runAttempt(sendRequests) {
  if (activeLease) return;
  const lease = (activeLease = new EnrollmentLease());
  try {
    const request = await createRequest(lease);
    if (lease !== activeLease) return;
    if (request) await sendRequests(lease, request);
    else releaseLease();
  } catch (error) {
    if (lease !== activeLease) return;
    cancelEnrollment(); // the request may have succeeded although its response was lost
    throw error;
  }
}

function renderProgress({ name, finger, state, captured, needed, error, person_id: personId }) {
  if (state === "done") {
    releaseLease();
    enrolledPersonId = personId;
    $("#enrollment-result").textContent = `${isolateText(name)}'s ${finger} is enrolled.`;
    return showStep("done", "Enrolled");
  }
  if (state !== "capturing" && state !== "captured") {
    releaseLease();
    return showStep("form", null, `Nothing was saved. ${error}`);
  }
  const segments = Array.from({ length: needed }, (_, index) =>
    createElement("i", { className: index < captured ? "captured" : "" }),
  );
  $("#enrollment-steps").replaceChildren(...segments);
  setText($("#enrollment-count"), `${captured} of ${needed} placements`);
  const isCaptured = state === "captured";
  const instructions = isCaptured
    ? `Save only if you saw ${isolateText(name)} place the finger. Nothing is stored until you do.`
    : "Place the same finger three times, and lift it in between. The door stays locked meanwhile.";
  setText($("#enrollment-instructions"), instructions);
  $("#enrollment-save").hidden = !isCaptured;
  $("#enrollment-present").hidden = isCaptured || !session.is_demo;
  $("#enrollment-present").value = name;
}

function readFileAsBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(new Error(`Cannot read ${file.name}; choose it again.`));
    reader.readAsDataURL(file);
  });
}

form.onsubmit = createHandler(() =>
  runAttempt(async (lease, request) => {
    const enrollment = await lease.startCapture(request);
    if (lease !== activeLease) return lease.cancel(); // the first cancellation may have overtaken the start
    setHeartbeatLease(lease.value);
    $("#enrollment-capture [role=alert]").replaceChildren();
    showStep("capture", `${isolateText(enrollment.name)}, ${enrollment.finger}`);
    renderProgress(enrollment);
  }),
);

$("#enrollment-capture").onsubmit = createHandler(async () => {
  const lease = activeLease;
  const enrollment = await lease.confirm();
  if (lease === activeLease) renderProgress(enrollment);
});

$("#enrollment-upload").onclick = () => form.reportValidity() && $("#enrollment-files").click();
$("#enrollment-files").onchange = createHandler(async ({ target }) => {
  const files = [...target.files];
  target.value = "";
  const totalBytes = files.reduce((sum, file) => sum + file.size, 0);
  if (files.length > MAX_FILE_COUNT || totalBytes > MAX_UPLOAD_MB * 2 ** 20) {
    throw new Error(`Choose at most ${MAX_FILE_COUNT} images of one finger, ${MAX_UPLOAD_MB} MB in total.`);
  }
  if (!files.length) return;
  await runAttempt(async (lease, request) => {
    await lease.uploadImages(request, await Promise.all(files.map(readFileAsBase64)));
    if (lease !== activeLease || !dialog.open) return lease.cancel();
    const enrollment = await lease.confirm();
    if (lease === activeLease) renderProgress(enrollment);
  });
});

$("#enrollment-present").onclick = createHandler(({ currentTarget }) =>
  requestJson("POST", "demo/present", { body: { name: currentTarget.value } }),
);
$("#enrollment-add-finger").onclick = createHandler(async () =>
  openEnrollmentDialog(await requestJson("GET", "person", { query: { id: enrolledPersonId } })),
);
$("#enrollment-details").onclick = createHandler(() => {
  dialog.close();
  return openPersonDialog(enrolledPersonId);
});

dialog.addEventListener("close", cancelEnrollment);
addEventListener("pagehide", () => {
  cancelEnrollment();
  dialog.close(); // the back-forward cache may restore this page
});
addListener("live-state", ({ enrolment: enrollment, lease }) => {
  if (!activeLease || lease !== activeLease.value) return;
  renderProgress(enrollment ?? { error: "The enrollment was interrupted; start it again." });
});
addListener("add-finger", openEnrollmentDialog);
