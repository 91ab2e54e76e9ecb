// Translates mouse, touch and wheel events on a canvas to pan, zoom and tap callbacks.
import { clamp } from "./dom.js";

const MAX_TAP_DISTANCE_PX = 8;

export function getCanvasPoint(canvas, event) {
  const box = canvas.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
}

export function bindGestures(canvas, { pan, zoom, tap, onPlainWheel }) {
  const pointers = new Map();
  const computeDistance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
  let dragDistance = 0;

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, getCanvasPoint(canvas, event));
    dragDistance = pointers.size > 1 ? Infinity : 0;
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!pointers.has(event.pointerId)) return;
    const [from, to] = [pointers.get(event.pointerId), getCanvasPoint(canvas, event)];
    const otherPoint = [...pointers.values()].find((point) => point !== from);
    pointers.set(event.pointerId, to);
    dragDistance += computeDistance(from, to);
    if (otherPoint) {
      const factor = Math.max(computeDistance(to, otherPoint), 1) / Math.max(computeDistance(from, otherPoint), 1);
      zoom(factor, (from[0] + otherPoint[0]) / 2, (from[1] + otherPoint[1]) / 2);
    }
    pan((to[0] - from[0]) / pointers.size, (to[1] - from[1]) / pointers.size);
  });
  canvas.addEventListener("pointerup", (event) => {
    if (pointers.delete(event.pointerId) && dragDistance < MAX_TAP_DISTANCE_PX) tap(...getCanvasPoint(canvas, event));
  });
  canvas.addEventListener("pointercancel", (event) => pointers.delete(event.pointerId));
  canvas.addEventListener("dblclick", (event) => zoom(2, ...getCanvasPoint(canvas, event)));

  // A wheel event without a modifier scrolls the page. A touchpad pinch arrives as a wheel event with Ctrl.
  const handleWheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return onPlainWheel();
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    zoom(2 ** clamp(-pixels / 80, -0.6, 0.6), ...getCanvasPoint(canvas, event));
  };
  canvas.addEventListener("wheel", handleWheel, { passive: false });
}
