// A canvas viewport. `x` and `y` are its center in map coordinates; `scale` is screen pixels per map unit.
import { scene } from "./data.js";

export class View {
  x = 0;
  y = 0;
  scale = 1;
  width = 0;
  height = 0;

  constructor(canvas, onResize) {
    [this.canvas, this.context] = [canvas, canvas.getContext("2d")];
    new ResizeObserver(() => {
      if (!canvas.clientWidth || !canvas.clientHeight || matchMedia("print").matches) return;
      [this.width, this.height] = [canvas.clientWidth, canvas.clientHeight];
      this.pixelRatio = Math.min(devicePixelRatio, 2);
      [canvas.width, canvas.height] = [this.width * this.pixelRatio, this.height * this.pixelRatio];
      onResize();
    }).observe(canvas);
  }

  get pxPerMetre() {
    return this.scale * scene.unitsPerMetre;
  }

  toScreen(x, y) {
    return [(x - this.x) * this.scale + this.width / 2, (y - this.y) * this.scale + this.height / 2];
  }

  toMap(x, y) {
    return [(x - this.width / 2) / this.scale + this.x, (y - this.height / 2) / this.scale + this.y];
  }

  // Converts a screen box to [left, top, right, bottom] in map coordinates.
  getMapBox(left = 0, top = 0, right = this.width, bottom = this.height) {
    return [...this.toMap(left, top), ...this.toMap(right, bottom)];
  }

  computeFitScale(width, height) {
    return Math.min(this.width / width, this.height / height);
  }

  clear() {
    this.context.setTransform(this.pixelRatio, 0, 0, this.pixelRatio, 0, 0);
    this.context.clearRect(0, 0, this.width, this.height);
    this.context.lineJoin = "round";
  }

  stroke(path, color, width, dashes = []) {
    [this.context.strokeStyle, this.context.lineWidth] = [color, width];
    this.context.setLineDash(dashes);
    this.context.stroke(path);
    this.context.setLineDash([]);
  }

  drawText(text, x, y, textAlign) {
    const font = "600 13px system-ui, Roboto, sans-serif";
    Object.assign(this.context, { font, textAlign, lineWidth: 3, strokeStyle: "#000c", fillStyle: "#fff" });
    this.context.strokeText(text, x, y);
    this.context.fillText(text, x, y);
  }

  // isPointInPath applies the context's transform to the path but not to the point.
  containsPoint(path, x, y) {
    return this.context.isPointInPath(path, x * this.pixelRatio, y * this.pixelRatio, "evenodd");
  }
}
