// The dialog that imports a staff list. Only the bytes and the options that it has previewed can be applied.
import { requestJson } from "./api.js";
import { $, createElement, createHandler, setText, showToast } from "./dom.js";
import { emitEvent } from "./event-bus.js";
import { formatCount } from "./formatting.js";
import { createRequestTracker } from "./timing.js";

const MAX_FILE_MB = 4;
const IMPORT_TIMEOUT_MS = 120_000;
const dialog = $("#import-dialog");
const form = $("#import-form");
const trackRequest = createRequestTracker();
let previewedBody = null;

const sendImportRequest = (body) =>
  requestJson("POST", "people/import", { body, signal: AbortSignal.timeout(IMPORT_TIMEOUT_MS) });

const formatSummary = ({ added, updated, skipped, unchanged_count }) =>
  `${added.length} new, ${updated.length} changed, ${unchanged_count} unchanged, ${skipped.length} skipped.`;

async function readRequestBody() {
  const { file, date_order, ignore_other_columns, allow_similar_names } = form.elements;
  if (file.files[0].size > MAX_FILE_MB * 2 ** 20) throw new Error(`The file exceeds ${MAX_FILE_MB} MB; split it.`);
  const buffer = await file.files[0].arrayBuffer().catch(() => {
    throw new Error("The file has changed, or cannot be read; choose it again.");
  });
  return {
    content: btoa(Array.from(new Uint8Array(buffer), (byte) => String.fromCharCode(byte)).join("")),
    date_order: date_order.value || null,
    ignore_other_columns: ignore_other_columns.checked,
    allow_similar_names: allow_similar_names.checked,
  };
}

function clearPreview() {
  trackRequest();
  previewedBody = null;
  $("#import-preview").hidden = $("#import-apply").hidden = true;
  $("[role=alert]", form).replaceChildren();
}

function renderPreview(result) {
  const unlistedText = `Not in the list, and keeping access: ${formatCount(result.unlisted_count, "person", "people")}.`;
  const lines = [...result.skipped, ...result.updated, ...result.added];
  $("#import-changes").replaceChildren(...lines.map((line) => createElement("li", {}, line)));
  $("#import-changes").hidden = !lines.length;
  $("#import-preview").hidden = false;
  setText($("#import-summary"), `${formatSummary(result)} ${result.unlisted_count ? unlistedText : ""}`);
  $("#import-apply").hidden = !(result.added.length || result.updated.length);
}

form.onchange = clearPreview;
// Choosing the same file again, after a correction, must read it again.
form.elements.file.onclick = ({ target }) => {
  target.value = "";
  clearPreview();
};

form.onsubmit = createHandler(async () => {
  clearPreview();
  const isLatestRequest = trackRequest();
  const body = await readRequestBody();
  const result = await sendImportRequest({ ...body, dry_run: true });
  if (!isLatestRequest()) return;
  previewedBody = body;
  renderPreview(result);
});

$("#import-apply").onclick = createHandler(async () => {
  const result = await sendImportRequest(previewedBody);
  dialog.close();
  showToast(`Imported: ${formatSummary(result)}`);
  emitEvent("gallery-changed");
});

export function openImportDialog() {
  form.reset();
  clearPreview();
  dialog.showModal();
}
