// Progress of the correction workflow: label, save, correct.
import { columns, readEmbeddedJson } from "./data.js";
import { getElement, formatCount, bindClick } from "./dom.js";
import { TARGET_LABEL_COUNT, labelSample } from "./label_dialog.js";
import { countLabeledInSample, labels } from "./labels.js";

const assignToAll = (selector, properties) => {
  for (const node of document.querySelectorAll(selector)) Object.assign(node, properties);
};

// The directory comes from the page's own URL, because an embedded path would be disclosed when the page is sent.
function formatOutputDirectory() {
  if (location.protocol !== "file:" || !readEmbeddedJson("scene-is-in-output-directory")) return "OUTPUT_DIRECTORY";
  const encodedPath = (location.host && `//${location.host}`) + location.pathname.replace(/\/[^/]*$/, "");
  const path = encodedPath.replace(/(%[\da-f]{2})+/gi, (bytes) => new URLSearchParams(`path=${bytes}`).get("path"));
  if (/^\/[a-z]:/i.test(path)) return `"${path.slice(1)}"`; // Windows
  return /^[\w./-]+$/.test(path) ? path : `'${path.replaceAll("'", "'\\''")}'`;
}

function formatSaveStatus(newLabelCount) {
  if (!labels.isStorageAvailable) return "Browser storage is unavailable for this page: save before you close it.";
  if (!newLabelCount) return "Your labels stay in this browser until you save them.";
  return `${formatCount(newLabelCount, "new label")}, ${labels.unsaved ? "kept in this browser but not yet saved" : "saved to your downloads"}.`;
}

function showProgress() {
  const [labeledCount, newLabelCount] = [countLabeledInSample(), labels.getLabeledIndices().filter(labels.isUnapplied).length];
  const targetCount = labeledCount < TARGET_LABEL_COUNT ? TARGET_LABEL_COUNT : columns.sample.length;
  assignToAll("progress", { max: targetCount || 1, value: labeledCount });
  assignToAll(".labeled-count", { textContent: `${labeledCount} of ${targetCount} labelled` });
  assignToAll(".save", { disabled: !labels.getLabeledIndices().length });
  const fileName = (!labels.unsaved && labels.getExportedFileName()) || "SAVED_FILE";
  assignToAll(".command", { textContent: `dmgbench correct ${formatOutputDirectory()} --labels ${fileName}` });
  assignToAll(".saving", { textContent: formatSaveStatus(newLabelCount) });
  getElement("start").textContent = labeledCount ? "Continue labelling" : "Start labelling";
  getElement("start").disabled = labeledCount === columns.sample.length;
  const shouldPromptSave = newLabelCount > 0 && labels.unsaved && labeledCount >= TARGET_LABEL_COUNT;
  for (const button of document.querySelectorAll(".save")) button.classList.toggle("primary", shouldPromptSave);
  getElement("start").classList.toggle("primary", labeledCount < TARGET_LABEL_COUNT);
  getElement("unsaved").hidden = !(newLabelCount && labels.unsaved);
}

assignToAll(".save", { onclick: () => labels.exportCsv() });
bindClick("start", labelSample);
labels.addEventListener("change", showProgress);
showProgress();
