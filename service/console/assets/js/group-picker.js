// The group checkboxes of the person dialog. Only the user's edits are kept, so a newer revision shows through.
import { requestJson } from "./api.js";
import { $, createElement } from "./dom.js";
import { hasRole } from "./session.js";

const fieldset = $("#person-groups");
const editedMemberships = new Map(); // by group name
let definedNames = [];
let memberNames = [];

const isSameName = (first, second) => first.toLowerCase() === second.toLowerCase();
const isStoredMember = (name) => memberNames.some((memberName) => isSameName(memberName, name));
const isSelected = (name) => editedMemberships.get(name) ?? isStoredMember(name);

function createCheckbox(name) {
  const onchange = ({ target }) => editedMemberships.set(name, target.checked);
  const properties = { type: "checkbox", checked: isSelected(name), disabled: !hasRole("administrator"), onchange };
  const checkbox = createElement("input", properties);
  return createElement("label", { className: "checkbox" }, checkbox, createElement("bdi", {}, name));
}

/** Show the groups of a person, or of a new person if it is null. */
export function renderGroupPicker(person) {
  memberNames = person?.groups ?? [];
  const names = hasRole("administrator") ? definedNames : memberNames;
  fieldset.hidden = !names.length;
  $(".row", fieldset).replaceChildren(...names.map(createCheckbox));
}

/** Fetch the groups to which an administrator can assign people. */
export async function loadGroupNames() {
  if (!hasRole("administrator")) return;
  const { groups } = await requestJson("GET", "groups");
  definedNames = groups.map((group) => group.name);
}

export const discardGroupEdits = () => editedMemberships.clear();

/** Return the selected group names, or null if they equal the stored ones. */
export function readEditedGroups() {
  const isEdited = definedNames.some((name) => isSelected(name) !== isStoredMember(name));
  return isEdited ? definedNames.filter(isSelected) : null;
}
