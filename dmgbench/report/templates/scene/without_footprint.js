// The table of detected buildings that have no footprint. Each row links to its position on the map.
import { scene, withoutFootprint } from "./data.js";
import { createSwatch } from "./details.js";
import { createElement, getElement } from "./dom.js";
import { showPoint } from "./map.js";

function createPointRow({ x, y, latLon, damage }) {
  const link = createElement("a", { href: "#map-section", onclick: () => showPoint(x, y) }, latLon);
  const cells = [[link], [createSwatch(damage), scene.classes[damage].name]];
  return createElement("tr", {}, ...cells.map((children) => createElement("td", { className: "text" }, ...children)));
}

const pointTable = getElement("without-footprint");
function fillPointTable() {
  for (const point of withoutFootprint.toSorted((a, b) => b.damage - a.damage)) pointTable.querySelector("tbody").append(createPointRow(point));
}
pointTable?.addEventListener("toggle", fillPointTable, { once: true });
document.querySelector("a[href='#without-footprint']")?.addEventListener("click", () => pointTable?.setAttribute("open", ""));
