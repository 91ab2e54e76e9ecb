// Turns each district name in the tables into a link to its buildings on the map.
import { createElement } from "./dom.js";
import { selectDistrict } from "./list.js";

for (const cell of document.querySelectorAll("#districts td:first-child")) {
  const name = cell.textContent;
  cell.replaceChildren(createElement("a", { href: "#map-section", onclick: () => selectDistrict(name) }, name));
}
