// Decodes the scene data that map_data.py encodes. All modules identify a building by its `index` in the columns.
import { getElement } from "./dom.js";
import { PolygonSet, accumulateInPlace } from "./shapes.js";

export const NOT_ASSESSED = 0;
export const readEmbeddedJson = (id) => JSON.parse(getElement(id).textContent);
export const scene = readEmbeddedJson("scene-index");
export const hasPre = readEmbeddedJson("scene-has-pre");

function decompressScript(script) {
  const text = atob(script.textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip")));
}

async function unpackColumns() {
  const integers = new Int32Array(await decompressScript(getElement("scene-columns")).arrayBuffer());
  const unpacked = {};
  let start = 0;
  for (const [name, length] of scene.columns) unpacked[name] = integers.subarray(start, (start += length));
  for (const name of scene.deltaEncodedColumns) accumulateInPlace(unpacked[name]);
  return unpacked;
}

const unpackField = async (script) => ({ name: script.dataset.field, values: await decompressScript(script).json() });

export const columns = await unpackColumns();
export const extraFields = await Promise.all([...document.querySelectorAll("script[data-field]")].map(unpackField));
export const buildings = new PolygonSet(columns, "building");
export const districts = new PolygonSet(columns, "district");

export const getDistrictName = (index) => scene.strings[columns.district[index]];

const formatDegrees = (units) => (units / 10 ** scene.degreeDecimals).toFixed(scene.degreeDecimals);
export const getLonLat = (index) => [columns.lon[index], columns.lat[index]].map(formatDegrees);

export const withoutFootprint = Array.from(columns.point_damage, (damage, index) => ({
  damage,
  x: columns.point_x[index],
  y: columns.point_y[index],
  latLon: [columns.point_lat[index], columns.point_lon[index]].map(formatDegrees).join(", "),
}));

// Latitude comes first, as map applications expect.
export const formatLatLon = (index) => (buildings.hasGeometry(index) ? getLonLat(index).reverse().join(", ") : "");
