// Two hands with one radio button per finger, in the enrollment form.
import { $, createElement } from "./dom.js";
import { capitalizeText } from "./formatting.js";

const FINGER_NAMES = ["thumb", "index", "middle", "ring", "little"];
const PREFERRED_LABELS = ["right index", "left index", "right middle", "left middle", "right ring", "left ring"];
const fields = $("#enrollment-form").elements;

function createHandPicker(side) {
  const createRadioButton = (fingerName) =>
    createElement("input", {
      type: "radio",
      name: "finger",
      value: `${side} ${fingerName}`,
      ariaLabel: capitalizeText(`${side} ${fingerName}`),
    });
  const fingerNames = side === "left" ? FINGER_NAMES.toReversed() : FINGER_NAMES;
  return createElement(
    "div",
    { className: `hand ${side}` },
    ...fingerNames.map(createRadioButton),
    createElement("span", { ariaHidden: "true" }, capitalizeText(side)),
  );
}

function updateFingerLabel() {
  $("#enrollment-finger").textContent = capitalizeText(fields.finger.value);
}

/** Select the first preferred finger that is not in `enrolledFingers`. */
export function selectUnusedFinger(enrolledFingers) {
  const isUnused = (label) => !enrolledFingers.some((finger) => finger.label === label);
  fields.finger.value = PREFERRED_LABELS.find(isUnused) ?? PREFERRED_LABELS[0];
  updateFingerLabel();
}

$("#finger-picker").append(createHandPicker("left"), createHandPicker("right"));
$("#finger-picker").onchange = updateFingerLabel;
