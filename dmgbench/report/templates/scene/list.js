// The building list, with filters by class and district, and search by id and user fields.
import { buildings, columns, getDistrictName, formatLatLon, extraFields, scene } from "./data.js";
import { createSwatch } from "./details.js";
import { getElement, formatCount, createElement, bindClick, bindKeys, throttleToFrame } from "./dom.js";
import { labels } from "./labels.js";
import { showBuilding, showDistrict, showWholeScene } from "./map.js";
import { selection } from "./selection.js";

const PAGE_SIZE = 50;
const [searchBox, classSelect, districtSelect, listRows] = ["search", "class", "district", "rows"].map(getElement);
let matches = [];

// Search ignores case and diacritics.
const normalizeText = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();

const EXACT_ID_RELEVANCE = 3;

// Returns a function that scores a building against `query`: 0 no match, 1 partial match, 2 exact field, 3 exact id.
function createRelevanceScorer(query) {
  for (const field of extraFields) field.normalizedValues ??= field.values.map(normalizeText);
  return (index) => {
    const id = String(columns.id[index]);
    if (id === query.replace(/^(building|#) */, "")) return EXACT_ID_RELEVANCE;
    if (extraFields.some((field) => field.normalizedValues[index] === query)) return 2;
    return Number(id.startsWith(query) || extraFields.some((field) => field.normalizedValues[index].includes(query)));
  };
}

function createClassFilter(optionValue) {
  if (optionValue === "labelled") return labels.getLabel;
  const selectedClasses = optionValue.split(" ").map(Number);
  return (index) => selectedClasses.includes(labels.getDamageClass(index));
}

// Returns the matching indices in descending order of relevance, then of damage class. An exact id ignores the filters.
function findMatches(query) {
  const [getRelevance, matchesClass] = [query ? createRelevanceScorer(query) : () => 1, createClassFilter(classSelect.value)];
  const district = districtSelect?.selectedIndex > 0 ? districtSelect.value : null;
  const buckets = Array.from({ length: 4 * scene.classes.length }, () => []);
  for (let index = 0; index < buildings.count; index++) {
    const relevance = getRelevance(index);
    const matchesFilters = matchesClass(index) && (district === null || getDistrictName(index) === district);
    if (matchesFilters || relevance === EXACT_ID_RELEVANCE) buckets[relevance * scene.classes.length + labels.getDamageClass(index)].push(index);
  }
  return [].concat(...buckets.slice(scene.classes.length).reverse());
}

const getQuery = () => normalizeText(searchBox.value.trim());

function createRow(index) {
  const [damage, query] = [labels.getDamageClass(index), getQuery()];
  const field = query && extraFields.find((candidate) => candidate.normalizedValues?.[index].includes(query));
  const button = createElement("button", { value: index }, String(columns.id[index]));
  const row = createElement(
    "tr",
    {},
    createElement("td", {}, button),
    createElement("td", {}, createSwatch(damage), scene.classes[damage].name),
    createElement("td", { className: "aside" }, field ? `${field.name}: ${field.values[index]}` : (getDistrictName(index) ?? "")),
    createElement("td", { className: "in-print" }, formatLatLon(index)),
  );
  row.addEventListener("click", () => {
    button.focus({ preventScroll: true }); // arrow key navigation continues from this row
    jumpToBuilding(index);
  });
  return row;
}

function showRows(count) {
  for (const index of matches.slice(listRows.rows.length, count)) listRows.append(createRow(index));
  const shownCount = listRows.rows.length;
  getElement("more").hidden = shownCount === matches.length;
  getElement("match-count").textContent = matches.length ? formatCount(matches.length, "building") : "No building matches.";
  highlightSelectedRow();
}

function highlightSelectedRow() {
  for (const button of listRows.querySelectorAll("button")) {
    button.closest("tr").classList.toggle("marked", Number(button.value) === selection.building);
  }
}

function refreshList(count = PAGE_SIZE) {
  matches = findMatches(getQuery());
  listRows.replaceChildren();
  showRows(count);
  getElement("search-panel").classList.toggle("filtered", matches.length < buildings.count);
}

function applyFilters() {
  refreshList();
  getElement("list").scrollTop = 0;
}

function jumpToBuilding(index) {
  showBuilding(index);
  getElement("map").scrollIntoView({ block: "nearest" });
}

function moveSelection(step) {
  const rowIndex = matches.indexOf(selection.building) + step;
  if (!(rowIndex in matches)) return;
  showRows(rowIndex + 1);
  jumpToBuilding(matches[rowIndex]);
  listRows.rows[rowIndex].querySelector("button").focus();
}

export function selectDistrict(name) {
  districtSelect.value = name;
  districtSelect.dispatchEvent(new Event("change"));
}

const { compare } = new Intl.Collator("en", { numeric: true });
for (const name of scene.districtNames.sort(compare)) districtSelect.add(new Option(name, name));
districtSelect?.addEventListener("change", () => {
  applyFilters();
  if (districtSelect.selectedIndex > 0) showDistrict(districtSelect.value);
  else showWholeScene();
});

classSelect.addEventListener("change", applyFilters);
searchBox.addEventListener("input", throttleToFrame(applyFilters));
searchBox.addEventListener("keydown", ({ key }) => {
  if (key !== "Enter") return;
  applyFilters();
  if (matches.length) jumpToBuilding(matches[0]);
});
bindKeys(listRows, { ArrowDown: () => moveSelection(1), ArrowUp: () => moveSelection(-1) });
bindClick("more", () => showRows(listRows.rows.length + 4 * PAGE_SIZE));
selection.addEventListener("change", highlightSelectedRow);
labels.addEventListener("change", () => refreshList(Math.max(listRows.rows.length, PAGE_SIZE)));

// A new label rebuilds the rows, so the browser cannot restore the focus. The row may also have moved or disappeared.
let focusedRowIndex = null;
getElement("map-section").addEventListener("focusin", ({ target }) => {
  focusedRowIndex = listRows.contains(target) ? target.closest("tr").sectionRowIndex : null;
});
getElement("label-dialog").addEventListener("close", () => {
  if (focusedRowIndex === null || document.activeElement.matches("main *")) return;
  const row = listRows.querySelector(".marked") ?? listRows.rows[Math.min(focusedRowIndex, listRows.rows.length - 1)];
  (row?.querySelector("button") ?? getElement("map-section")).focus();
});

// Only a filtered list is printed.
let screenRowCount = PAGE_SIZE;
addEventListener("beforeprint", () => {
  screenRowCount = listRows.rows.length;
  if (matches.length < buildings.count) showRows(matches.length);
});
addEventListener("afterprint", () => refreshList(screenRowCount));
refreshList();
