// Building or district polygons with their bounding boxes.
export function accumulateInPlace(values) {
  for (let index = 1; index < values.length; index++) values[index] += values[index - 1];
  return values;
}

export class PolygonSet {
  constructor(columns, prefix) {
    [this.x, this.y] = [columns[`${prefix}_x`], columns[`${prefix}_y`]];
    this.ringEnds = accumulateInPlace(columns[`${prefix}_rings`]);
    this.vertexEnds = accumulateInPlace(columns[`${prefix}_vertices`]);
    this.count = this.ringEnds.length;
    [this.left, this.top] = [0, 0].map(() => new Float32Array(this.count).fill(Infinity));
    [this.right, this.bottom] = [0, 0].map(() => new Float32Array(this.count).fill(-Infinity));
    for (let index = 0, vertex = 0; index < this.count; index++) {
      for (; vertex < this.vertexEnds[this.ringEnds[index] - 1]; vertex++) {
        this.left[index] = Math.min(this.left[index], this.x[vertex]);
        this.right[index] = Math.max(this.right[index], this.x[vertex]);
        this.top[index] = Math.min(this.top[index], this.y[vertex]);
        this.bottom[index] = Math.max(this.bottom[index], this.y[vertex]);
      }
    }
  }

  hasGeometry(index) {
    return Number.isFinite(this.left[index]);
  }

  intersectsBox(index, box) {
    return this.right[index] >= box[0] && this.bottom[index] >= box[1] && this.left[index] <= box[2] && this.top[index] <= box[3];
  }

  findIntersecting(box) {
    const indices = [];
    for (let index = 0; index < this.count; index++) if (this.intersectsBox(index, box)) indices.push(index);
    return indices;
  }

  getCenter(index) {
    return [(this.left[index] + this.right[index]) / 2, (this.top[index] + this.bottom[index]) / 2];
  }

  getSize(index) {
    return [this.right[index] - this.left[index], this.bottom[index] - this.top[index]];
  }

  buildPath(index, view) {
    const path = new Path2D();
    for (let ring = this.ringEnds[index - 1] ?? 0; ring < this.ringEnds[index]; ring++) {
      const firstVertex = this.vertexEnds[ring - 1] ?? 0;
      path.moveTo(...view.toScreen(this.x[firstVertex], this.y[firstVertex]));
      for (let vertex = firstVertex + 1; vertex < this.vertexEnds[ring]; vertex++) path.lineTo(...view.toScreen(this.x[vertex], this.y[vertex]));
      path.closePath();
    }
    return path;
  }
}
