// The labeling dialog: the pre and post images of one building. The prediction is shown only after the user labels it.
import { buildings, columns, hasPre, scene } from "./data.js";
import { getElement, bindClick, bindKeys } from "./dom.js";
import { drawImagery, imageryEvents, preloadEmbeddedTiles } from "./imagery.js";
import { labelOptions, countLabeledInSample, labels, getLabelName, findNextUnlabeled } from "./labels.js";
import { drawHighlight, drawScaleBar } from "./overlays.js";
import { View } from "./view.js";

export const TARGET_LABEL_COUNT = Math.min(100, columns.sample.length);
const WIDE_VIEW_FACTOR = 3;
const MIN_DISPLAY_MS = 400; // an earlier input is the second half of a double tap, not a label for the image

const labelDialog = getElement("label-dialog");
const phases = hasPre ? ["pre", "post"] : ["post"];
const panes = phases.map((phase) => ({ phase, view: new View(getElement(`label-${phase}`), drawPanes) }));
const isPressed = (id) => getElement(id).getAttribute("aria-pressed") === "true";
let currentBuilding = null; // index of the displayed building; null when the sample is complete
let isSampleMode = true;
let displayTime = null; // when the displayed building's images were first drawn; null while they load

export function labelSample() {
  isSampleMode = true;
  openLabelDialog(findNextUnlabeled());
}

export function labelBuilding(index) {
  isSampleMode = false;
  openLabelDialog(index);
}

function openLabelDialog(index) {
  getElement("label-feedback").textContent = "";
  labelDialog.classList.toggle("single", !isSampleMode);
  labelDialog.showModal();
  displayBuilding(index);
}

function displayBuilding(index) {
  currentBuilding = index;
  displayTime = index === null ? performance.now() : null;
  labelDialog.setAttribute("aria-busy", index !== null);
  labelDialog.classList.toggle("done", index === null);
  labelDialog.dataset.building = index === null ? "" : columns.id[index];
  getElement("label-dialog-title").textContent = index === null ? "The sample is labelled" : "How damaged is this building?";
  getElement("sample-position").textContent = index === null ? "" : formatSamplePosition(index);
  getElement("undo").disabled = !findUndoEntry();
  getElement("no-pre-image").hidden = index === null || !columns.post_only[index];
  getElement("target-reached").hidden = !isSampleMode || index === null || countLabeledInSample() < TARGET_LABEL_COUNT || scene.hasEstimates;
  labelDialog.focus(); // otherwise Space would activate the last clicked label button
  drawPanes();
  const nextBuilding = columns.sample.find((candidate) => candidate !== index && !labels.isSampleAnswer(candidate));
  if (nextBuilding !== undefined) preloadEmbeddedTiles(computeFrameBox(nextBuilding));
}

function computeFrameBox(index) {
  const [[x, y], halfSize] = [buildings.getCenter(index), (columns.frame[index] * scene.unitsPerPixel) / 2];
  return [x - halfSize, y - halfSize, x + halfSize, y + halfSize];
}

function formatSamplePosition(index) {
  const row = isSampleMode ? columns.sample.indexOf(index) + 1 : 0;
  return `Building ${columns.id[index]}${row ? `, row ${row} of the sample` : ""}`;
}

// The building's frame fills the pane, unless that would crop the building.
function computePaneScale(view, index) {
  const fillScale = Math.max(view.width, view.height) / (columns.frame[index] * scene.unitsPerPixel);
  return Math.min(fillScale, 0.85 * view.computeFitScale(...buildings.getSize(index))) / (isPressed("wider") ? WIDE_VIEW_FACTOR : 1);
}

function drawPanes() {
  if (!labelDialog.open || currentBuilding === null || !panes.every(({ view }) => view.width)) return;
  const embeddedOnly = !isPressed("wider") && scene.unlabeledSample.includes(currentBuilding);
  const states = panes.map(({ phase, view }) => {
    [view.x, view.y] = buildings.getCenter(currentBuilding);
    view.scale = computePaneScale(view, currentBuilding);
    view.clear();
    const state = drawImagery(view, phase, { embeddedOnly });
    if (isPressed("outline")) drawHighlight(view, currentBuilding, "#3ee6ff", 1.5);
    drawScaleBar(view);
    return state;
  });
  const loading = states.some((state) => state.loading);
  if (!loading) displayTime ??= performance.now();
  labelDialog.setAttribute("aria-busy", loading);
  getElement("low-resolution-warning").hidden = loading || states.every((state) => state.isCenterFullResolution);
}

// Reloading the labels displays another building if a second tab has answered this one.
function isInputAccepted() {
  const index = currentBuilding;
  labels.reload();
  return index === currentBuilding && displayTime !== null && performance.now() - displayTime >= MIN_DISPLAY_MS;
}

function submitLabel(label) {
  if (!isInputAccepted() || currentBuilding === null) return;
  const predictedClassName = scene.classes[columns.model[currentBuilding]].name;
  labels.assign(currentBuilding, label, isSampleMode);
  getElement("label-feedback").textContent = `Previous label: ${getLabelName(label)}; model prediction: ${predictedClassName}.`;
  getElement("label-feedback").animate({ opacity: [0, 1] }, 200);
  getElement("label-options").children[labelOptions.findIndex((option) => option.label === label)].animate({ scale: [0.95, 1] }, 200);
  if (!isSampleMode) labelDialog.close();
}

const findUndoEntry = () => labels.history.findLast((entry) => (isSampleMode ? entry.inSample : entry.i === currentBuilding));

function undoLabel() {
  const entry = isInputAccepted() && findUndoEntry();
  if (!entry) return;
  labels.remove(entry);
  displayBuilding(entry.i);
  getElement("label-feedback").textContent = "Undone. Select a label.";
}

function toggleButton(id) {
  getElement(id).setAttribute("aria-pressed", !isPressed(id));
  drawPanes();
}

const dialogKeyHandlers = { u: undoLabel, Backspace: undoLabel, o: () => toggleButton("outline"), w: () => toggleButton("wider") };
labelOptions.forEach(({ label }, optionIndex) => {
  dialogKeyHandlers[optionIndex + 1] = () => submitLabel(label);
  getElement("label-options").children[optionIndex].addEventListener("click", dialogKeyHandlers[optionIndex + 1]);
});
bindKeys(labelDialog, dialogKeyHandlers, { repeat: false });
bindClick("undo", dialogKeyHandlers.u);
bindClick("outline", dialogKeyHandlers.o);
bindClick("wider", dialogKeyHandlers.w);
bindClick("close-label-dialog", () => labelDialog.close());
labels.addEventListener("change", () => {
  if (labelDialog.open && isSampleMode && labels.isSampleAnswer(currentBuilding)) displayBuilding(findNextUnlabeled());
});
imageryEvents.addEventListener("load", drawPanes);
