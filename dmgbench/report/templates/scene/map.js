// The map's viewport, rendering and hit testing.
import { buildings, columns, districts, scene } from "./data.js";
import { getElement, clamp, bindClick, bindKeys, throttleToFrame } from "./dom.js";
import { bindGestures } from "./gestures.js";
import { drawImagery, imageryEvents } from "./imagery.js";
import { labels } from "./labels.js";
import { drawBuildings, drawBuildingsWithoutFootprint, drawDistricts, drawHighlight, drawScaleBar } from "./overlays.js";
import { selection } from "./selection.js";
import { Swipe } from "./swipe.js";
import { View } from "./view.js";

const MAX_PX_PER_METER = 16;
const HIT_RADIUS_PX = 12; // a click within this distance of a building selects it
const PAN_STEP_PX = 80;
const POINT_FRAME_M = 80;

const redrawMap = throttleToFrame(drawMap);
const mapView = new View(getElement("map").querySelector("canvas"), () => {
  getElement("map").style.setProperty("--aspect-ratio", mapView.width / mapView.height); // printing uses the on-screen aspect ratio
  if (isWholeSceneShown) showWholeScene();
  drawMap();
  getElement("map").classList.add("ready");
});
const swipe = new Swipe(mapView, redrawMap);
const visibleClasses = [];
let isWholeSceneShown = true;

function drawMap() {
  if (!mapView.width) return;
  const selectedIndex = selection.building;
  if (selectedIndex !== null && buildings.hasGeometry(selectedIndex) && !buildings.intersectsBox(selectedIndex, mapView.getMapBox())) selection.set(null);
  mapView.clear();
  const imageryStates = [drawImagery(mapView, "pre", { right: swipe.x }), drawImagery(mapView, "post", { left: swipe.x })];
  getElement("no-tiles").hidden = !imageryStates.some((state) => state.missing);
  drawBuildings(mapView, visibleClasses);
  drawBuildingsWithoutFootprint(mapView, visibleClasses);
  drawDistricts(mapView);
  swipe.draw();
  drawScaleBar(mapView);
  if (selection.building !== null) drawHighlight(mapView, selection.building, "#3ee6ff", 3);
}

function setViewport(x, y, scale) {
  const fitScale = mapView.computeFitScale(scene.width, scene.height);
  const maxScale = Math.max(fitScale, MAX_PX_PER_METER / scene.unitsPerMetre);
  Object.assign(mapView, { x, y, scale: clamp(scale, fitScale / 8, maxScale) });
  isWholeSceneShown = false;
  redrawMap();
}

export function showWholeScene() {
  setViewport(scene.width / 2, scene.height / 2, mapView.computeFitScale(scene.width, scene.height));
  isWholeSceneShown = true;
}

export function showDistrict(name) {
  const index = scene.districts.indexOf(name);
  if (!districts.hasGeometry(index)) return showWholeScene();
  setViewport(...districts.getCenter(index), 0.9 * mapView.computeFitScale(...districts.getSize(index)));
}

// Centers a point. If the divider would cross it, the divider moves left to expose the post image.
export function showPoint(x, y, frameSize = POINT_FRAME_M * scene.unitsPerMetre) {
  setViewport(x, y, mapView.computeFitScale(frameSize, frameSize));
  if (Math.abs(swipe.fraction - 0.5) < 0.25) swipe.moveTo(0.25);
}

export function showBuilding(index) {
  selection.set(index);
  if (buildings.hasGeometry(index)) showPoint(...buildings.getCenter(index), 1.5 * columns.frame[index] * scene.unitsPerPixel);
}

function panMap(deltaX, deltaY) {
  setViewport(mapView.x - deltaX / mapView.scale, mapView.y - deltaY / mapView.scale, mapView.scale);
}

function zoomMap(factor, x = mapView.width / 2, y = mapView.height / 2) {
  const anchor = mapView.toMap(x, y);
  setViewport(mapView.x, mapView.y, mapView.scale * factor);
  const shiftedAnchor = mapView.toScreen(...anchor);
  panMap(x - shiftedAnchor[0], y - shiftedAnchor[1]);
}

function selectBuildingAt(x, y) {
  const [mapX, mapY] = mapView.toMap(x, y);
  const computeDistance = (index) => Math.hypot(buildings.getCenter(index)[0] - mapX, buildings.getCenter(index)[1] - mapY);
  const nearbyIndices = buildings
    .findIntersecting(mapView.getMapBox(x - HIT_RADIUS_PX, y - HIT_RADIUS_PX, x + HIT_RADIUS_PX, y + HIT_RADIUS_PX))
    .filter((index) => visibleClasses[labels.getDamageClass(index)])
    .sort((a, b) => computeDistance(a) - computeDistance(b));
  selection.set(nearbyIndices.find((index) => mapView.containsPoint(buildings.buildPath(index, mapView), x, y)) ?? nearbyIndices[0] ?? null);
  const isPanelBelowMap = getElement("details").offsetTop > getElement("map").offsetTop + mapView.height;
  if (isPanelBelowMap) getElement("details").scrollIntoView({ block: "nearest" });
}

const showZoomHint = () => getElement("wheel-hint").animate({ opacity: [1, 1, 0] }, 1400);
bindGestures(mapView.canvas, { pan: panMap, zoom: zoomMap, tap: selectBuildingAt, onPlainWheel: showZoomHint });
bindKeys(mapView.canvas, {
  ArrowLeft: () => panMap(PAN_STEP_PX, 0),
  ArrowRight: () => panMap(-PAN_STEP_PX, 0),
  ArrowUp: () => panMap(0, PAN_STEP_PX),
  ArrowDown: () => panMap(0, -PAN_STEP_PX),
  Enter: () => selectBuildingAt(mapView.width / 2, mapView.height / 2),
});
const mapKeyHandlers = {
  "+": () => zoomMap(2),
  "=": () => zoomMap(2),
  "-": () => zoomMap(0.5),
  b: () => swipe.toggleSide(),
};
bindClick("zoom-in", mapKeyHandlers["+"]);
bindClick("zoom-out", mapKeyHandlers["-"]);
bindClick("fit", showWholeScene);
bindKeys(getElement("map-section"), mapKeyHandlers);

for (const checkbox of document.querySelectorAll("#map-section .legend input")) {
  visibleClasses[checkbox.value] = checkbox.checked; // the browser may restore the checkbox state on reload
  checkbox.addEventListener("change", () => {
    visibleClasses[checkbox.value] = checkbox.checked;
    redrawMap();
  });
}
imageryEvents.addEventListener("load", redrawMap);
labels.addEventListener("change", redrawMap);
selection.addEventListener("change", redrawMap);
