// The draggable divider between the pre and post images, and the tags that name them.
import { hasPre } from "./data.js";
import { getElement, clamp, bindKeys } from "./dom.js";
import { getCanvasPoint } from "./gestures.js";

export class Swipe {
  fraction = hasPre ? 0.5 : 0; // fraction of the width that shows the pre image

  constructor(view, onMove) {
    const handle = getElement("swipe");
    Object.assign(this, { view, onMove, handle });
    handle.addEventListener("pointerdown", (event) => handle.setPointerCapture(event.pointerId));
    handle.addEventListener("pointermove", (event) => {
      if (handle.hasPointerCapture(event.pointerId)) this.moveTo(getCanvasPoint(view.canvas, event)[0] / view.width);
    });
    bindKeys(handle, {
      ArrowLeft: () => this.moveTo(this.fraction - 0.05),
      ArrowRight: () => this.moveTo(this.fraction + 0.05),
      Home: () => this.moveTo(0),
      End: () => this.moveTo(1),
    });
  }

  get x() {
    return this.fraction * this.view.width;
  }

  moveTo(fraction) {
    if (hasPre) this.fraction = clamp(fraction, 0, 1);
    this.onMove();
  }

  toggleSide() {
    this.moveTo(this.fraction > 0 ? 0 : 1);
  }

  // Each tag is visible only while it lies entirely over its image.
  draw() {
    const [preTag, postTag] = [getElement("tag-before"), getElement("tag-after")];
    preTag.style.visibility = preTag.offsetLeft + preTag.offsetWidth > this.x ? "hidden" : "";
    postTag.style.visibility = postTag.offsetLeft < this.x ? "hidden" : "";
    this.handle.style.left = `${100 * this.fraction}%`;
    this.handle.style.setProperty("--inward", `${clamp(this.x, 26, this.view.width - 26) - this.x}px`);
    this.handle.setAttribute("aria-valuenow", Math.round(100 * this.fraction));
    this.view.context.fillStyle = "#fff";
    this.view.context.fillRect(this.x - 1, 0, 2, this.view.height);
  }
}
