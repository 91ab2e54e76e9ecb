// Pre and post imagery: a whole-scene preview, overlaid with embedded or external full-resolution tiles.
import { readEmbeddedJson, scene } from "./data.js";
import { getElement } from "./dom.js";

const MAX_VISIBLE_TILES = 120; // above this count, only the preview is drawn
const MAX_CACHED_IMAGES = 500;

async function loadPreview(phase) {
  await getElement(phase).decode();
  return createImageBitmap(getElement(phase));
}

const [prePreview, postPreview] = await Promise.all(["pre", "post"].map(loadPreview));
const previews = { pre: prePreview, post: postPreview };
const previewDownsampleFactor = Math.round(scene.width / scene.unitsPerPixel / postPreview.width); // scene pixels per preview pixel

const convertBoxToMapUnits = (box) => box.map((pixels) => pixels * scene.unitsPerPixel);
const tileManifest = readEmbeddedJson("scene-tiles");
const externalTiles = tileManifest.boxes.map((box) => {
  const stem = `${tileManifest.directory}/${box.join("_")}`;
  return { box: convertBoxToMapUnits(box), pre: `${stem}_pre.jpg`, post: `${stem}_post.jpg` };
});
const embeddedTiles = readEmbeddedJson("scene-crops").map(([box, pre, post]) => ({ box: convertBoxToMapUnits(box), pre, post }));

export const imageryEvents = new EventTarget(); // emits "load" when a tile request completes
const imageCache = new Map(); // LRU cache by URL; the most recently used entry is last

function requestImage(src) {
  let image = imageCache.get(src);
  if (!image) {
    image = Object.assign(new Image(), { src });
    image.onload = image.onerror = () => imageryEvents.dispatchEvent(new Event("load"));
  }
  imageCache.delete(src);
  imageCache.set(src, image);
  if (imageCache.size > MAX_CACHED_IMAGES) imageCache.delete(imageCache.keys().next().value);
  return image;
}

const boxesOverlap = (a, b) => a[0] < b[2] && a[1] < b[3] && b[0] < a[2] && b[1] < a[3];

// Preloads the next building's tiles, so that its first frame is at full resolution.
export function preloadEmbeddedTiles(box) {
  for (const tile of embeddedTiles.filter((candidate) => boxesOverlap(candidate.box, box))) [tile.pre, tile.post].forEach(requestImage);
}

// Edges are snapped to device pixels to avoid seams between tiles.
function drawImageInBox(view, image, box) {
  const corners = [...view.toScreen(box[0], box[1]), ...view.toScreen(box[2], box[3])];
  const [left, top, right, bottom] = corners.map((px) => Math.round(px * view.pixelRatio) / view.pixelRatio);
  view.context.drawImage(image, left, top, right - left, bottom - top);
}

// Draws the `phase` image between the screen columns `left` and `right`, and returns the load state of its tiles.
export function drawImagery(view, phase, { left = 0, right = view.width, embeddedOnly = false } = {}) {
  const box = view.getMapBox(left, 0, right);
  const isPreviewSufficient = previewDownsampleFactor === 1 || view.scale * scene.unitsPerPixel * previewDownsampleFactor * view.pixelRatio < 1.2;
  const tiles = (isPreviewSufficient ? [] : embeddedOnly ? [embeddedTiles] : [embeddedTiles, externalTiles])
    .map((source) => source.filter((tile) => boxesOverlap(tile.box, box)))
    .filter((visibleTiles) => visibleTiles.length <= MAX_VISIBLE_TILES)
    .flat()
    .map((tile) => ({ box: tile.box, image: requestImage(tile[phase]) }));
  const loadedTiles = tiles.filter(({ image }) => image.complete && image.naturalWidth);

  view.context.save();
  view.context.clip(new Path2D(`M${left} 0H${right}V${view.height}H${left}Z`));
  drawImageInBox(view, previews[phase], [0, 0, scene.width, scene.height]);
  for (const tile of loadedTiles) drawImageInBox(view, tile.image, tile.box);
  view.context.restore();

  return {
    loading: tiles.some(({ image }) => !image.complete),
    missing: tiles.some(({ image }) => image.complete && !image.naturalWidth),
    isCenterFullResolution: isPreviewSufficient || loadedTiles.some((tile) => boxesOverlap(tile.box, [view.x, view.y, view.x + 1, view.y + 1])),
  };
}
