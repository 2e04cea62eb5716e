// DOM helpers and shared components. Strings are inserted only as text nodes; the content security policy forbids HTML.
// A `severity` is one of the CSS classes "success", "warning" and "error", or "" for neutral.

const TOAST_DURATION_MS = 5000;
const DOUBLE_CLICK_INTERVAL_MS = 500;
const DOUBLE_CLICK_DISTANCE_PX = 16;

export const $ = (selector, root = document) => root.querySelector(selector);

/** Create an element with the given DOM properties. Falsy children are skipped. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

/** Set a node's text only if it differs, so that a screen reader does not announce it again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Create an SVG element for a symbol in icons.svg. */
export function createIcon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS($("svg").namespaceURI, tag));
  use.setAttribute("href", `icons.svg#${name}`);
  svg.setAttribute("aria-hidden", "true");
  svg.append(use);
  return svg;
}

export const createBadge = (iconName, severity = "") =>
  createElement("span", { className: `badge ${severity}` }, createIcon(iconName));
export const createPill = (text, severity = "") => createElement("span", { className: `pill ${severity}` }, text);
export const createEmptyState = (text) => createElement("li", { className: "empty-state" }, text);
export const createListItem = (...children) => createElement("li", { className: "list-item" }, ...children);

/** Create the title and the optional subtitle of a list item. */
export function createItemText(title, subtitle) {
  return createElement(
    "span",
    { className: "item-text" },
    createElement("strong", {}, createElement("bdi", {}, title)),
    subtitle && createElement("small", {}, subtitle),
  );
}

/** Create a circle with a person's initials, whose hue is a hash of the name. */
export function createAvatar(name) {
  const initials = name.split(/\s+/).map((word) => [...word][0]);
  const text = initials[0] + (initials.length > 1 ? initials.at(-1) : "");
  const avatar = createElement("span", { className: "avatar", ariaHidden: "true" }, text.toUpperCase());
  const hue = [...name].reduce((hash, character) => (hash * 47 + character.codePointAt(0)) % 360, 0);
  avatar.style.setProperty("--hue", hue);
  return avatar;
}

let toastTimer;
export function showToast(text) {
  $("#toast").textContent = text;
  $("#toast").hidePopover(); // showing it again raises it above an open dialog
  $("#toast").showPopover();
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").textContent = ""), TOAST_DURATION_MS);
}

/** Wrap an async event handler, so that it is not reentered and its error is shown in its form or in a toast. */
export function createHandler(handleEvent) {
  return async (event) => {
    event.preventDefault();
    const control = event.submitter ?? event.currentTarget;
    const errorElement = control.closest("form")?.querySelector("[role=alert]");
    if (control.ariaDisabled) return;
    control.ariaDisabled = "true"; // `disabled` would remove the keyboard focus
    errorElement?.replaceChildren();
    try {
      await handleEvent(event);
    } catch (error) {
      if (errorElement) errorElement.textContent = error.message;
      else showToast(error.message);
      errorElement?.scrollIntoView({ block: "nearest" });
    } finally {
      control.ariaDisabled = null;
    }
  };
}

/**
 * Show a modal question with a Cancel button.
 * @param {{label: string, value: *, className?: string}[]} choices The other buttons.
 * @returns {Promise<*>} The chosen `value`, or null on cancellation.
 */
export function requestChoice(title, text, choices) {
  const dialog = $("#confirm-dialog");
  let chosenValue = null;
  const createButton = ({ label, value, className = "" }) => {
    const onclick = () => {
      chosenValue = value;
      dialog.close();
    };
    return createElement("button", { className, onclick }, label);
  };
  $("#confirm-title").textContent = title;
  $("#confirm-text").textContent = text;
  $("footer", dialog).replaceChildren(...[{ label: "Cancel", value: null }, ...choices].map(createButton));
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(chosenValue), { once: true }));
}

/** Show a modal confirmation dialog, and resolve to true if the user accepts. */
export const requestConfirmation = (title, text, acceptLabel, buttonClass = "") =>
  requestChoice(title, text, [{ label: acceptLabel, value: true, className: `primary ${buttonClass}` }]);

/** Ignore the second click of a double click or tap, which would act on a state that the user has not seen. */
export function suppressDoubleClicks() {
  let previousClick, previousButton;
  const handleClick = (event) => {
    const button = event.target.closest("button");
    if (!event.detail || !button) return; // `detail` is 0 for the keyboard
    const isOnReplacedButton =
      previousClick &&
      button !== previousButton &&
      event.timeStamp - previousClick.timeStamp < DOUBLE_CLICK_INTERVAL_MS &&
      Math.hypot(event.x - previousClick.x, event.y - previousClick.y) < DOUBLE_CLICK_DISTANCE_PX;
    if (event.detail > 1 || isOnReplacedButton) {
      event.preventDefault();
      event.stopPropagation();
    } else {
      [previousClick, previousButton] = [event, button];
    }
  };
  addEventListener("click", handleClick, { capture: true });
}
