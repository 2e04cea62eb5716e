// The People page: the enrolled people, searched and paginated by the server.
import { requestJson } from "./api.js";
import {
  $,
  createAvatar,
  createElement,
  createEmptyState,
  createHandler,
  createIcon,
  createItemText,
  createPill,
  setText,
  showToast,
} from "./dom.js";
import { restoreFilters, saveFilters } from "./filter-storage.js";
import { describeAccessStatus, describePerson, formatCount, isolateText } from "./formatting.js";
import { openNewPersonDialog, openPersonDialog } from "./person.js";
import { openImportDialog } from "./staff-import.js";
import { createRequestTracker } from "./timing.js";

const PAGE_SIZE = 50;
const MAX_PAGE_SIZE = 500;
const DEBOUNCE_MS = 150;
const list = $("#people");
const filterForm = $("#people-filters");
const trackRequest = createRequestTracker();
let visibleCount = PAGE_SIZE;
let renderedJson, debounceTimer;

function createPersonItem(person) {
  const button = createElement(
    "button",
    { className: "list-item", value: person.id, onclick: createHandler(() => openPersonDialog(person.id)) },
    createAvatar(person.name),
    createItemText(person.name, describePerson(person)),
    createPill(...describeAccessStatus(person)),
    createIcon("next"),
  );
  return createElement("li", {}, button);
}

/** Replace the list if it has changed. The keyboard focus is preserved. */
function renderPeople(people, total, search) {
  const json = JSON.stringify([people, total, search]);
  if (json === renderedJson) return;
  renderedJson = json;
  const focusedId = list.contains(document.activeElement) && document.activeElement.value;
  list.replaceChildren(...people.map(createPersonItem));
  [...list.querySelectorAll("button")].find((button) => button.value === focusedId)?.focus({ preventScroll: true });
  $("#people-more").hidden = people.length >= total;
  setText($("#people-count"), `${formatCount(total, "person", "people")} ${search ? "found" : "enrolled"}`);
  if (total) return;
  list.append(createEmptyState(search ? `Nobody matches “${isolateText(search)}”.` : "Nobody is enrolled yet."));
}

export async function showPage() {
  const isLatestRequest = trackRequest();
  const search = filterForm.elements.search.value.trim();
  const people = [];
  let page;
  do {
    const limit = Math.min(MAX_PAGE_SIZE, visibleCount - people.length);
    page = await requestJson("GET", "people", { query: { search, offset: people.length, limit } });
    if (!isLatestRequest()) return;
    people.push(...page.people);
  } while (people.length < Math.min(visibleCount, page.total));
  renderPeople(people, page.total, search);
}

export const refreshPage = showPage;

restoreFilters(filterForm);
filterForm.onsubmit = (event) => event.preventDefault();
filterForm.oninput = () => {
  saveFilters(filterForm);
  visibleCount = PAGE_SIZE;
  trackRequest();
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(() => showPage().catch((error) => showToast(error.message)), DEBOUNCE_MS);
};
$("#people-more").onclick = createHandler(() => {
  visibleCount += PAGE_SIZE;
  return showPage();
});
$("#people-add").onclick = createHandler(openNewPersonDialog);
$("#people-import").onclick = openImportDialog;
