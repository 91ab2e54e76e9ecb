// The details panel of the selected building. It is outside the map, so that it does not occlude the imagery.
import { NOT_ASSESSED, buildings, columns, getDistrictName, formatLatLon, extraFields, scene } from "./data.js";
import { getElement, createElement, bindClick, bindKeys, formatThousands } from "./dom.js";
import { labelBuilding } from "./label_dialog.js";
import { labels, getLabelName } from "./labels.js";
import { selection } from "./selection.js";

export const createSwatch = (damage) => createElement("i", { className: `swatch ${scene.classes[damage].label}` });

function formatClassSource(index) {
  const label = labels.getLabel(index);
  if (label && label !== "cannot-tell") return labels.isUnapplied(index) ? "Your label, not yet in the counts" : "Your label";
  if (columns.damage[index] === NOT_ASSESSED) return null;
  return columns.refitted[index] ? "The model, refitted to your labels" : "The model";
}

function listAttributes(index) {
  const [damage, label] = [labels.getDamageClass(index), labels.getLabel(index)];
  return [
    ["Reason", damage === columns.damage[index] && scene.strings[columns.reason[index]]],
    ["Classified by", formatClassSource(index)],
    ["Your label", label && label !== scene.classes[damage].label && getLabelName(label)],
    ["Model prediction", damage !== columns.model[index] && scene.classes[columns.model[index]].name],
    ["Post image", scene.strings[columns.acquisition[index]]],
    ["District", getDistrictName(index)],
    ["Area", columns.area[index] && `${formatThousands(columns.area[index])} m²`],
    ...extraFields.map(({ name, values }) => [name, values[index]]),
  ].filter(([, text]) => text);
}

function renderDetails() {
  const index = selection.building;
  getElement("details").hidden = index === null;
  if (index === null) return;
  const damage = labels.getDamageClass(index);
  getElement("details-class").replaceChildren(createSwatch(damage), scene.classes[damage].name);
  getElement("details-id").textContent = `Building ${columns.id[index]}`;
  getElement("attributes").replaceChildren(...listAttributes(index).flatMap(([name, text]) => [createElement("dt", {}, name), createElement("dd", {}, text)]));
  getElement("coordinates").textContent = formatLatLon(index);
  getElement("coordinates").parentElement.hidden = getElement("relabel").hidden = !buildings.hasGeometry(index);
}

const relabelSelected = () => buildings.hasGeometry(selection.building) && labelBuilding(selection.building);
const closeDetails = () => selection.set(null);
selection.addEventListener("change", renderDetails);
labels.addEventListener("change", renderDetails);
bindClick("relabel", relabelSelected);
bindClick("close-details", closeDetails);
bindKeys(getElement("map-section"), { Escape: closeDetails, g: relabelSelected });
