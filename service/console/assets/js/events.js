// The Events page: the event log, filtered and paginated by the server.
import { requestJson, sendRequest } from "./api.js";
import {
  $,
  createBadge,
  createElement,
  createEmptyState,
  createHandler,
  createItemText,
  createListItem,
  setText,
} from "./dom.js";
import { addListener } from "./event-bus.js";
import { restoreFilters, saveFilters } from "./filter-storage.js";
import { describeEvent, formatDate, formatTime, getEventTypes } from "./formatting.js";
import { getDoorDate, session } from "./session.js";
import { createRequestTracker } from "./timing.js";

const PAGE_SIZE = 50;
const SCAN_TIMEOUT_MS = 1500; // limits the requests that are sent to fill one page with a rare event type
const REFRESH_OVERLAP_S = 15; // a grant can be marked as undelivered some seconds after it is logged
const DEBOUNCE_MS = 250;
const DAY_OFFSETS_BY_PERIOD = { today: [0, 0], yesterday: [-1, -1], week: [-6, 0], month: [-29, 0] };
const list = $("#events");
const filterForm = $("#events-filters");
const filters = filterForm.elements;
const trackRequest = createRequestTracker();
let results; // {query, events, cursor, readTime} of the displayed list
let debounceTimer;

/** Create an event's list item. With `showDate`, an event from another day shows its date instead of its time. */
export function createEventItem(event, { showDate = false } = {}) {
  const { title, subtitle, icon, severity } = describeEvent(event);
  const usesDate = showDate && !event.local_time.startsWith(getDoorDate());
  return createListItem(
    createBadge(icon, severity),
    createItemText(title, subtitle),
    createElement("time", { dateTime: event.time }, (usesDate ? formatDate : formatTime)(event.local_time)),
  );
}

function applyPeriod() {
  if (filters.period.value === "custom") return;
  const dayOffsets = DAY_OFFSETS_BY_PERIOD[filters.period.value];
  [filters.first_day.value, filters.last_day.value] = dayOffsets?.map((offset) => getDoorDate(offset)) ?? ["", ""];
}

function getFilterQuery() {
  const readFilter = (name) => (filters[name].validity.valid && filters[name].value.trim()) || null;
  return {
    event: filters.category.value ? getEventTypes(filters.category.value) : null,
    ...(filters.person_id.value ? { person_id: filters.person_id.value } : { person: readFilter("person") }),
    actor: readFilter("actor"),
    first_day: readFilter("first_day"),
    last_day: readFilter("last_day"),
  };
}

/** Fetch about one page of the events before `cursor`. Returns {events, cursor, readTime}. */
async function fetchEvents(query, cursor) {
  const startTime = Date.now();
  const events = [];
  let readTime;
  do {
    const page = await requestJson("GET", "events", { query: { ...query, before: cursor, limit: PAGE_SIZE } });
    events.push(...page.events);
    cursor = page.next;
    readTime ??= page.read_time;
  } while (cursor && events.length < PAGE_SIZE && Date.now() - startTime < SCAN_TIMEOUT_MS);
  return { events, cursor, readTime };
}

function renderEvents() {
  const { events, cursor } = results;
  const items = Object.entries(Object.groupBy(events, (event) => formatDate(event.local_time, "full"))).flatMap(
    ([heading, dayEvents]) => [
      createElement("li", { className: "date-heading" }, heading),
      ...dayEvents.map((event) => createEventItem(event)),
    ],
  );
  const emptyText = cursor ? "No recent matches. Choose “Show older” to search further." : "No matching events.";
  list.replaceChildren(...(items.length ? items : [createEmptyState(emptyText)]));
  $("#events-more").hidden = !cursor;
}

export async function showPage() {
  const isLatestRequest = trackRequest();
  applyPeriod();
  setText($("#events-time-zone"), `Times are in the device's system time zone: ${session.time_zone}.`);
  const query = getFilterQuery();
  results = null;
  try {
    const page = await fetchEvents(query);
    if (!isLatestRequest()) return;
    results = { query, ...page };
    renderEvents();
  } catch (error) {
    if (!isLatestRequest()) return;
    list.replaceChildren(createEmptyState(error.message));
    $("#events-more").hidden = true;
    results = {}; // has no query, so the next refresh loads the page again
  }
}

/** Fetch the events since the previous read, and keep the older pages and the scroll position. */
export async function refreshPage() {
  const refreshedResults = results;
  if (!results) return;
  applyPeriod();
  if (JSON.stringify(results.query) !== JSON.stringify(getFilterQuery())) return showPage();
  const since = Math.floor(results.readTime - REFRESH_OVERLAP_S);
  const page = await fetchEvents({ ...results.query, since });
  if (results !== refreshedResults) return;
  if (page.cursor || page.readTime < results.readTime) return showPage();
  const events = [...page.events, ...results.events.filter((event) => Date.parse(event.time) < since * 1000)];
  results.readTime = page.readTime;
  if (results.cursor > since) results.cursor = since;
  if (JSON.stringify(events) === JSON.stringify(results.events)) return;
  results.events = events;
  const previousHeight = list.offsetHeight;
  renderEvents();
  if (list.getBoundingClientRect().top < 0) scrollBy(0, list.offsetHeight - previousHeight);
}

async function suggestNames() {
  const query = { search: filters.person.value, limit: 8 };
  const { people } = await requestJson("GET", "people", { query });
  $("#name-suggestions").replaceChildren(...people.map(({ name }) => createElement("option", { value: name })));
}

restoreFilters(filterForm);
filterForm.onsubmit = (event) => event.preventDefault();
filterForm.oninput = ({ target }) => {
  if (target.type === "date") filters.period.value = "custom";
  if (target === filters.person) filters.person_id.value = "";
  applyPeriod();
  saveFilters(filterForm);
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(() => {
    showPage();
    if (target === filters.person) suggestNames().catch(() => {});
  }, DEBOUNCE_MS);
};

$("#events-more").onclick = createHandler(async () => {
  const extendedResults = results;
  if (!results) return;
  const page = await fetchEvents(results.query, results.cursor);
  if (results !== extendedResults) return;
  results.events.push(...page.events);
  results.cursor = page.cursor;
  renderEvents();
});

$("#events-export").onclick = createHandler(async () => {
  const label = $("#events-export span");
  const originalText = label.textContent;
  const response = await sendRequest("GET", "events.csv", { query: getFilterQuery() });
  let byteCount = 0;
  const progressStream = new TransformStream({
    transform(chunk, controller) {
      byteCount += chunk.length;
      label.textContent = `${(byteCount / 1e6).toFixed(1)} MB so far`;
      controller.enqueue(chunk);
    },
  });
  try {
    const href = URL.createObjectURL(await new Response(response.body.pipeThrough(progressStream)).blob());
    createElement("a", { href, download: "door-events.csv" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch {
    throw new Error("The download was interrupted; try again.");
  } finally {
    label.textContent = originalText;
  }
});

addListener("show-events", ({ id, name }) => {
  filterForm.reset();
  filters.person.value = name;
  filters.person_id.value = id;
  saveFilters(filterForm);
  location.hash = "events";
});
