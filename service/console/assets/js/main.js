// The entry point: authentication, and routing by URL fragment.
import { clearToken, getToken, pollJson, replaceToken, requestJson, setToken } from "./api.js";
import * as dashboard from "./dashboard.js";
import { $, createHandler, setText, showToast, suppressDoubleClicks } from "./dom.js";
import { openEnrollmentDialog } from "./enrollment.js";
import { addListener, emitEvent } from "./event-bus.js";
import * as events from "./events.js";
import * as groups from "./groups.js";
import * as health from "./health.js";
import { runPreviewLoop } from "./live.js";
import * as people from "./people.js";
import { session, updateSession } from "./session.js";
import { sleep } from "./timing.js";

// By URL fragment. Each module exports showPage(), and refreshPage() for periodic updates.
const PAGES = { door: dashboard, people, groups, events, health };
const REFRESH_INTERVAL_MS = 3000;
const TOKEN_PREFIX = "#token=";
const SIGN_OUT_REASON_KEY = "sign-out-reason";

const getCurrentPageName = () => Object.keys(PAGES).find((name) => location.hash === `#${name}`) ?? "door";
const isSignedIn = () => !$("#app-shell").hidden && getToken();

function loadCurrentPage() {
  if (!isSignedIn()) return;
  PAGES[getCurrentPageName()].showPage().catch((error) => showToast(error.message));
  health.updateHealth().catch(() => {});
}

function handleNavigation() {
  if (location.hash.startsWith(TOKEN_PREFIX)) return restoreSession();
  if (!isSignedIn()) return;
  const currentName = getCurrentPageName();
  for (const name of Object.keys(PAGES)) {
    $(`#page-${name}`).hidden = name !== currentName;
    $(`nav [href="#${name}"]`).ariaCurrent = name === currentName ? "page" : null;
  }
  const heading = $(`#page-${currentName} h1`);
  document.title = `${heading.textContent} · fvedge`;
  heading.focus({ preventScroll: true });
  scrollTo(0, 0);
  loadCurrentPage();
}

async function refreshSession() {
  updateSession(await pollJson("session"));
  setText($("#login-name"), session.name);
  setText($("#login-role"), `Signed in as ${session.name}, with the role ${session.role}.`);
  $("#password-form").elements.name.defaultValue = session.name;
}

async function showApplication() {
  await refreshSession();
  $("#sign-in").hidden = true;
  $("#app-shell").hidden = false;
  handleNavigation();
}

/** Sign in with the token from the URL fragment or from sessionStorage, or else show the sign-in form. */
async function restoreSession() {
  if (location.hash.startsWith(TOKEN_PREFIX)) {
    setToken(location.hash.slice(TOKEN_PREFIX.length));
    history.replaceState(null, "", "#door");
  }
  let reason = sessionStorage.getItem(SIGN_OUT_REASON_KEY);
  sessionStorage.removeItem(SIGN_OUT_REASON_KEY);
  if (getToken()) await showApplication().catch((error) => (reason = error.message));
  if (isSignedIn()) return;
  clearToken(); // a reload of the sign-in form must not resume a session
  $("#sign-in-form [role=alert]").textContent = reason;
  $("#sign-in").hidden = false;
  $("#sign-in-form").elements.password.focus();
}

async function runRefreshLoop() {
  for (; ; await sleep(REFRESH_INTERVAL_MS)) {
    if (document.hidden || !isSignedIn()) continue;
    try {
      await refreshSession();
      await health.updateHealth();
    } catch (error) {
      health.renderUnknownHealth(error.message);
      setText($("#stale-banner"), `This page may be out of date. ${error.message}`);
      continue;
    }
    await PAGES[getCurrentPageName()].refreshPage().then(
      () => setText($("#stale-banner"), ""),
      (error) => setText($("#stale-banner"), `This page may be out of date. ${error.message}`),
    );
  }
}

addListener("gallery-changed", loadCurrentPage);
addListener("signed-out", (reason) => {
  sessionStorage.clear();
  if (reason) sessionStorage.setItem(SIGN_OUT_REASON_KEY, reason);
  location.reload(); // removes all names and images from the DOM
});

$("#sign-in-form").onsubmit = createHandler(async ({ target }) => {
  clearToken();
  const { token } = await requestJson("POST", "session", { body: Object.fromEntries(new FormData(target)) });
  setToken(token);
  await showApplication();
  target.reset();
});

$("#password-form").onsubmit = createHandler(async ({ target }) => {
  const { password, new_password, confirmation } = Object.fromEntries(new FormData(target));
  if (new_password !== confirmation) throw new Error("The new passwords do not match; type them again.");
  const request = requestJson("PUT", "password", { body: { password, new_password } });
  await replaceToken(request.then(({ token }) => token));
  $("#account-dialog").close();
  showToast("The password has been changed.");
});

$("#sign-out").onclick = createHandler(async () => {
  try {
    await requestJson("DELETE", "session", { allowedStatus: 401 });
  } catch (error) {
    throw new Error(`You are still signed in. ${error.message}`);
  }
  emitEvent("signed-out");
});

$("#account-open").onclick = () => $("#account-dialog").showModal();
$("#account-dialog").onclose = () => {
  $("#password-form").reset();
  $("#password-form [role=alert]").replaceChildren();
};
for (const button of document.querySelectorAll("[data-enroll]")) button.onclick = () => openEnrollmentDialog();
for (const button of document.querySelectorAll("[data-close]")) button.onclick = () => button.closest("dialog").close();
// A link's default action would scroll to the element whose id equals the fragment.
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    if (link.hash !== location.hash) history.pushState(null, "", link.hash);
    handleNavigation();
  };
}
suppressDoubleClicks();
addEventListener("hashchange", handleNavigation);

await restoreSession();
runPreviewLoop();
runRefreshLoop();
