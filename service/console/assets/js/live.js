// The live camera preview, which is polled only while it is visible.
import { getToken, pollJson } from "./api.js";
import { $, setText } from "./dom.js";
import { emitEvent } from "./event-bus.js";
import { hasRole } from "./session.js";
import { sleep } from "./timing.js";

const CANVAS_SIZE_PX = 960; // the longer side
const VISIBILITY_POLL_INTERVAL_MS = 100;
const RETRY_DELAY_MS = 1000;
const OUTLINE_COLORS = { adjust: "#fcd34d", default: "#5eead4" }; // by prompt
const DISCONNECTED_STATE = { prompt: "no_camera", prompt_text: "No connection", isDisconnected: true };

let heartbeatLease = null;

/** Set the enrollment lease that each poll renews, or null for none. */
export const setHeartbeatLease = (lease) => (heartbeatLease = lease);

function findVisiblePreview() {
  if (document.hidden || !getToken()) return null;
  return [$("#enrollment-preview"), $("#door-preview")].find((preview) => preview.offsetParent);
}

async function renderPreview(
  preview,
  { prompt, prompt_text: promptText, picture: frame, enrolment: enrollment, lease },
) {
  const canvas = $("canvas", preview);
  const context = canvas.getContext("2d");
  preview.dataset.prompt = prompt;
  setText($("figcaption", preview), lease && enrollment?.state === "captured" ? "Captured" : promptText);
  if (prompt === "no_camera" || !hasRole("enroller")) context.clearRect(0, 0, canvas.width, canvas.height);
  if (!frame) return;
  const jpegBytes = Uint8Array.from(atob(frame.jpeg), (character) => character.charCodeAt(0));
  const image = await createImageBitmap(new Blob([jpegBytes]));
  const scale = CANVAS_SIZE_PX / Math.max(image.width, image.height);
  Object.assign(canvas, { width: image.width * scale, height: image.height * scale });
  context.imageSmoothingQuality = "high";
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  image.close();
  frame.outline.forEach(([x, y]) => context.lineTo(x * scale, y * scale));
  context.closePath();
  const strokeStyle = OUTLINE_COLORS[prompt] ?? OUTLINE_COLORS.default;
  Object.assign(context, { strokeStyle, lineWidth: 5, lineJoin: "round" });
  context.stroke();
}

/** Poll the live state indefinitely, render it, and emit each response as a "live-state" event. */
export async function runPreviewLoop() {
  let previousPreview;
  while (true) {
    const preview = findVisiblePreview();
    const wait = preview === previousPreview; // a preview that has just appeared gets its first frame immediately
    previousPreview = preview;
    if (!preview) {
      await sleep(VISIBILITY_POLL_INTERVAL_MS);
      continue;
    }
    const lease = heartbeatLease;
    try {
      const liveState = { lease, ...(await pollJson("live", { query: { wait, lease } })) };
      await renderPreview(preview, liveState);
      if (preview === findVisiblePreview()) emitEvent("live-state", liveState);
    } catch {
      await renderPreview(preview, DISCONNECTED_STATE);
      emitEvent("live-state", DISCONNECTED_STATE);
      await sleep(RETRY_DELAY_MS);
    }
  }
}
