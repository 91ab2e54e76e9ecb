// The user's labels: those that `dmgbench correct` has applied, and the newer ones in localStorage.
import { NOT_ASSESSED, columns, getLonLat, readEmbeddedJson, scene } from "./data.js";
import { createElement } from "./dom.js";

export const labelOptions = readEmbeddedJson("scene-label-options").map(([label, name]) => ({ label, name }));
export const getLabelName = (label) => labelOptions.find((option) => option.label === label).name;

const STORAGE_KEY = `dmgbench-labels-${scene.run}`;
// Repeating a run at another precision can renumber its buildings, so stored labels are verified by position.
const isAtPosition = (index, lonLat) => getLonLat(index).every((degrees, axis) => Math.abs(degrees - lonLat[axis]) < 2e-5);

const appliedEntries = new Map();
columns.id.forEach((id, index) => {
  const [label, time, inSample] = scene.labels[id] ?? [];
  if (label) appliedEntries.set(index, { label, time, inSample });
});
const getAppliedLabel = (index) => appliedEntries.get(index)?.label ?? null;

// Entries of earlier releases have no time. An exported one is outdated if `correct` has since applied another label.
function upgradeEntry({ was, saved, ...entry }) {
  return { time: saved && was !== getAppliedLabel(entry.i) ? 0 : Date.now(), inSample: true, ...entry };
}

// Each file has a unique name, because a browser renames a repeated download. label_store.py matches this format.
function formatFileName(time) {
  const localTime = new Date(time - new Date(time).getTimezoneOffset() * 60_000).toISOString();
  return `labels-${localTime.slice(0, 19).replace(/[-:]/g, "").replace("T", "-")}.csv`;
}

class LabelStore extends EventTarget {
  // The stored format is { steps: history, unsaved, exportTime }. Each history entry has these keys:
  //   i: building index; at: its [lon, lat]; label: the assigned label; time: Unix time in milliseconds;
  //   inSample: whether it belongs to a row of the random sample.
  history = [];
  unsaved = false;
  exportTime = null;
  isStorageAvailable = true;
  #entriesByIndex = new Map();

  constructor() {
    super();
    this.reload();
    addEventListener("storage", ({ key }) => key === STORAGE_KEY && this.reload()); // another tab changed the labels
    addEventListener("beforeunload", (event) => this.unsaved && !this.isStorageAvailable && event.preventDefault());
  }

  getLabel = (index) => this.#entriesByIndex.get(index)?.label ?? null;
  isSampleAnswer = (index) => this.#entriesByIndex.get(index)?.inSample ?? false;
  isUnapplied = (index) => this.getLabel(index) !== getAppliedLabel(index) || this.isSampleAnswer(index) !== (appliedEntries.get(index)?.inSample ?? false);
  getLabeledIndices = () => [...this.#entriesByIndex.keys()];
  getExportedFileName = () => this.exportTime && formatFileName(this.exportTime);

  // Returns the damage class to display: the label's class if it has one, otherwise the class in the results.
  getDamageClass(index) {
    const label = this.getLabel(index);
    if (!label) return columns.damage[index];
    if (label === "not-a-building") return NOT_ASSESSED;
    const damage = scene.classes.findIndex((damageClass) => damageClass.label === label);
    return damage < 0 ? columns.damage[index] : damage;
  }

  assign(index, label, inSample) {
    const time = Math.max(Date.now(), (this.#entriesByIndex.get(index)?.time ?? 0) + 1); // clocks can differ
    this.history.push({ i: index, at: getLonLat(index), label, time, inSample });
    this.#store(true);
  }

  remove(entry) {
    this.history = this.history.filter((candidate) => candidate !== entry);
    this.#store(true);
  }

  exportCsv() {
    this.reload();
    const indices = [...new Set([...columns.sample.filter(this.getLabel), ...this.getLabeledIndices()])];
    const rows = indices.map((index) => {
      const { label, time, inSample } = this.#entriesByIndex.get(index);
      return [columns.id[index], ...getLonLat(index), label, scene.run, new Date(time).toISOString(), inSample ? "yes" : "no"];
    });
    const text = ["building_id,lon,lat,damage,run,labelled_at,in_sample", ...rows, ""].join("\n");
    this.exportTime = Math.max(Date.now(), this.exportTime + 1000);
    createElement("a", { href: URL.createObjectURL(new Blob([text], { type: "text/csv" })), download: this.getExportedFileName() }).click();
    this.#store(false);
  }

  // Call this before a change, because the storage event of another tab's change may not have arrived yet.
  reload() {
    try {
      const stored = this.isStorageAvailable && JSON.parse(localStorage.getItem(STORAGE_KEY));
      if (stored) {
        this.history = stored.steps
          .map(upgradeEntry)
          .filter((entry) => isAtPosition(entry.i, entry.at) && entry.time > (appliedEntries.get(entry.i)?.time ?? 0));
        [this.unsaved, this.exportTime] = [stored.unsaved, stored.exportTime ?? null];
      }
    } catch {
      this.isStorageAvailable = false;
    }
    this.#rebuildLabels();
  }

  #store(unsaved) {
    this.unsaved = unsaved;
    try {
      localStorage.setItem(STORAGE_KEY, JSON.stringify({ steps: this.history, unsaved, exportTime: this.exportTime }));
    } catch {
      this.isStorageAvailable = false;
    }
    this.#rebuildLabels();
  }

  #rebuildLabels() {
    this.#entriesByIndex = new Map(appliedEntries);
    for (const entry of this.history) this.#entriesByIndex.set(entry.i, { ...entry, inSample: entry.inSample || this.isSampleAnswer(entry.i) });
    this.dispatchEvent(new Event("change"));
  }
}

export const labels = new LabelStore();

// The sample is labeled in order, because only a prefix of it is a random sample.
export const findNextUnlabeled = () => columns.sample.find((index) => !labels.isSampleAnswer(index)) ?? null;
export const countLabeledInSample = () => columns.sample.filter(labels.isSampleAnswer).length;
