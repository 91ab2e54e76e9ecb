// Map overlays: buildings, districts and a scale bar.
import { NOT_ASSESSED, buildings, districts, scene, withoutFootprint } from "./data.js";
import { clamp } from "./dom.js";
import { labels } from "./labels.js";

const MAX_POLYGON_COUNT = 4000; // above this count, or at a low zoom, buildings are drawn as dots
const MIN_POLYGON_PX_PER_METER = 0.45;
const POINT_RADIUS_M = 8;
const CLASS_DRAW_ORDER = [1, NOT_ASSESSED, 2, 3, 4]; // undamaged buildings must not occlude unassessed ones
const dotCanvas = document.createElement("canvas");

export function drawBuildings(view, visibleClasses) {
  const indicesByClass = scene.classes.map(() => []);
  for (const index of buildings.findIntersecting(view.getMapBox())) indicesByClass[labels.getDamageClass(index)].push(index);
  const layers = CLASS_DRAW_ORDER.filter((damage) => visibleClasses[damage]).map((damage) => [damage, indicesByClass[damage]]);
  const exceedsPolygonLimit = layers.reduce((sum, [, indices]) => sum + indices.length, 0) > MAX_POLYGON_COUNT;
  if (exceedsPolygonLimit || view.pxPerMetre < MIN_POLYGON_PX_PER_METER) {
    return drawDots(view, layers, clamp(Math.round(12 * view.pxPerMetre), exceedsPolygonLimit ? 2 : 3, 8));
  }
  for (const [damage, indices] of layers) {
    for (const index of indices) drawPolygon(view, buildings.buildPath(index, view), damage);
  }
}

// Unassessed buildings are black and white, to be visible on both cloud and nodata.
function drawPolygon(view, path, damage) {
  const isZoomedOut = view.pxPerMetre < 1.5;
  const color = damage === NOT_ASSESSED ? "#ffffff" : scene.classes[damage].color;
  if (isZoomedOut) {
    view.context.fillStyle = `${color}59`;
    view.context.fill(path, "evenodd");
  }
  if (damage !== NOT_ASSESSED) return view.stroke(path, color, isZoomedOut ? 1.25 : 2);
  view.stroke(path, "#000", isZoomedOut ? 3 : 4);
  view.stroke(path, color, isZoomedOut ? 1.5 : 2, isZoomedOut ? [] : [6, 4]);
}

// Writes directly to a pixel buffer, because one canvas call per dot is too slow for 100,000 dots.
function drawDots(view, layers, dotSize) {
  const { width, height } = Object.assign(dotCanvas, { width: view.width, height: view.height });
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  const drawSquares = (indices, hex, size) => {
    const [color] = new Uint32Array(Uint8Array.of(...hex.match(/\w\w/g).map((pair) => parseInt(pair, 16)), 255).buffer);
    for (const index of indices) {
      const center = buildings.getCenter(index);
      const screenPoint = view.toScreen(center[0], center[1]);
      const left = Math.round(screenPoint[0] - size / 2);
      const top = Math.round(screenPoint[1] - size / 2);
      for (let y = Math.max(top, 0); y < Math.min(top + size, height); y++) {
        for (let x = Math.max(left, 0); x < Math.min(left + size, width); x++) pixels[y * width + x] = color;
      }
    }
  };
  for (const [damage, indices] of layers) {
    if (damage === NOT_ASSESSED) drawSquares(indices, "#000000", dotSize + 2);
    drawSquares(indices, damage === NOT_ASSESSED ? "#ffffff" : scene.classes[damage].color, dotSize);
  }
  dotCanvas.getContext("2d").putImageData(image, 0, 0);
  view.context.drawImage(dotCanvas, 0, 0);
}

export function drawBuildingsWithoutFootprint(view, visibleClasses) {
  const [[left, top, right, bottom], radius] = [view.getMapBox(), Math.max(3, POINT_RADIUS_M * view.pxPerMetre)];
  const paths = scene.classes.map(() => new Path2D());
  for (const { x, y, damage } of withoutFootprint) {
    if (!visibleClasses[damage] || x < left || x > right || y < top || y > bottom) continue;
    const [screenX, screenY] = view.toScreen(x, y);
    paths[damage].moveTo(screenX + radius, screenY);
    paths[damage].arc(screenX, screenY, radius, 0, 2 * Math.PI);
  }
  for (const damage of CLASS_DRAW_ORDER) view.stroke(paths[damage], scene.classes[damage].color, 2, radius > 6 ? [4, 3] : []);
}

export function drawHighlight(view, index, color, width) {
  const path = buildings.buildPath(index, view);
  view.stroke(path, "#000b", width + 2);
  view.stroke(path, color, width);
}

export function drawDistricts(view) {
  for (const index of districts.findIntersecting(view.getMapBox())) {
    const path = districts.buildPath(index, view);
    view.stroke(path, "#0007", 3);
    view.stroke(path, "#fff", 1.25);
    const name = scene.districts[index];
    const [width, height] = districts.getSize(index).map((units) => units * view.scale);
    if (width > 40 + 8 * name.length) {
      const [x, centerY] = view.toScreen(...districts.getCenter(index));
      const y = centerY - Math.min(32, height / 4); // offset to avoid the swipe handle
      if (view.containsPoint(path, x, y)) view.drawText(name, x, y, "center");
    }
  }
}

export function drawScaleBar(view) {
  const maxMeters = Math.min(120, view.width / 3) / view.pxPerMetre;
  const power = 10 ** Math.floor(Math.log10(maxMeters));
  const meters = power * ([5, 2].find((step) => step * power <= maxMeters) ?? 1);
  const bar = new Path2D(`M12 ${view.height - 18}v6h${meters * view.pxPerMetre}v-6`);
  view.stroke(bar, "#000c", 4);
  view.stroke(bar, "#fff", 2);
  view.drawText(meters < 1000 ? `${meters} m` : `${meters / 1000} km`, 18, view.height - 19, "left");
}
