// DOM, event and formatting utilities.
export const getElement = (id) => document.getElementById(id);
export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
export const formatThousands = (number) => number.toLocaleString("en");
export const formatCount = (number, noun) => `${formatThousands(number)} ${noun}${number === 1 ? "" : "s"}`;

// String children are inserted as text nodes, never parsed as HTML.
export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function bindClick(id, handler) {
  getElement(id)?.addEventListener("click", () => handler());
}

// Digits also match by physical key code, because the AZERTY layout requires Shift to type them.
export function bindKeys(target, handlers, { repeat = true } = {}) {
  target.addEventListener("keydown", (event) => {
    const handler = handlers[event.key] ?? handlers[event.key.toLowerCase()] ?? handlers[event.code.replace("Digit", "")];
    if (!handler || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target.matches("input[type=search], select")) return; // these controls handle text input
    event.preventDefault();
    if (repeat || !event.repeat) handler();
  });
}

// Returns a function that schedules `handler` at most once per animation frame.
export function throttleToFrame(handler) {
  let isScheduled = false;
  return () => {
    if (isScheduled) return;
    isScheduled = true;
    requestAnimationFrame(() => {
      isScheduled = false;
      handler();
    });
  };
}

// If the browser denies clipboard access, the text remains selected for manual copying.
for (const button of document.querySelectorAll("[data-copy]")) {
  button.addEventListener("click", async () => {
    const source = getElement(button.dataset.copy);
    getSelection().selectAllChildren(source);
    const isCopied = await navigator.clipboard?.writeText(source.textContent).then(() => true, () => false);
    button.textContent = isCopied ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}
