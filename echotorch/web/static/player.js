// The image viewer of both pages: an image with its contours, with zoom, pan and brightness.
// Points are [x, y] in input pixels, with pixel centres at integers.
import { clamp, createHtml, createSvg } from "./dom.js";

const MIN_VISIBLE_CONFIDENCE = 0.2; // a wall segment with a lower mean confidence is drawn as inferred

// Return one SVG path for each Catmull-Rom segment between consecutive points.
function buildSplineSegments(points, closed) {
  const count = points.length;
  const getPoint = (index) => points[closed ? (index + count) % count : clamp(index, 0, count - 1)];
  const getControlPoint = (from, before, after) =>
    from.map((value, axis) => value + (after[axis] - before[axis]) / 6);
  return points.slice(closed ? 0 : 1).map((_, index) => {
    const [a, b, c, d] = [-1, 0, 1, 2].map((step) => getPoint(index + step));
    return `M${b}C${getControlPoint(b, a, c)} ${getControlPoint(c, d, b)} ${c}`;
  });
}

export class Player {
  image = null;
  contours = null; // { closed, walls: { name: points }, confidence: { name: values } }
  buildOverlay = () => {}; // returns additional SVG nodes to draw over the image
  #box = [0, 0, 1, 1];
  #aspect = 1;
  #zoom = 1;
  #centre = [0, 0];

  constructor(viewport) {
    this.viewport = viewport;
    this.canvas = createHtml("canvas");
    this.layer = createSvg("svg");
    viewport.prepend(this.canvas, this.layer);
    new ResizeObserver(() => this.draw()).observe(viewport);
    const handleWheel = (event) => {
      event.preventDefault();
      this.zoomBy(Math.exp(-clamp(event.deltaY, -100, 100) / 500), this.getImagePoint(event));
    };
    viewport.addEventListener("wheel", handleWheel, { passive: false });
    viewport.onpointerdown = (event) => this.pan(event);
  }

  // Set the images' bounding box in input pixels and their pixel aspect. A change resets the zoom.
  setGeometry({ box, aspect }) {
    if (String([box, aspect]) === String([this.#box, this.#aspect])) return;
    [this.#box, this.#aspect] = [box, aspect];
    this.zoomToImage();
  }

  get #scales() {
    const [left, top, right, bottom] = this.#box;
    const fitScale = Math.min(
      this.viewport.clientWidth / (right - left),
      this.viewport.clientHeight / (bottom - top) / this.#aspect,
    );
    return [1, this.#aspect].map((axisScale) => 0.96 * fitScale * this.#zoom * axisScale);
  }

  get #viewportCentre() {
    return [this.viewport.clientWidth / 2, this.viewport.clientHeight / 2];
  }

  toScreen(points) {
    const [scales, viewportCentre] = [this.#scales, this.#viewportCentre];
    return points.map((point) =>
      point.map((value, axis) => (value - this.#centre[axis]) * scales[axis] + viewportCentre[axis]),
    );
  }

  fromScreen(position) {
    const [scales, viewportCentre] = [this.#scales, this.#viewportCentre];
    return position.map((value, axis) => (value - viewportCentre[axis]) / scales[axis] + this.#centre[axis]);
  }

  getScreenPosition(event) {
    const { left, top } = this.viewport.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  getImagePoint(event) {
    return this.fromScreen(this.getScreenPosition(event));
  }

  zoomToImage() {
    const [left, top, right, bottom] = this.#box;
    [this.#zoom, this.#centre] = [1, [(left + right - 1) / 2, (top + bottom - 1) / 2]];
    this.draw();
  }

  // Zoom so that `points` fill the viewport.
  zoomToPoints(points) {
    this.#zoom = 1;
    const corners = [Math.min, Math.max].map((reduce) =>
      [0, 1].map((axis) => reduce(...points.map((point) => point[axis]))),
    );
    const [low, high] = this.toScreen(corners);
    this.#centre = corners[0].map((value, axis) => (value + corners[1][axis]) / 2);
    this.zoomBy(
      Math.min(...this.#viewportCentre.map((half, axis) => (1.7 * half) / (high[axis] - low[axis]))),
    );
  }

  zoomBy(factor, fixedPoint = this.#centre) {
    const zoom = clamp(this.#zoom * factor, 0.5, 16);
    this.#centre = this.#centre.map(
      (value, axis) => fixedPoint[axis] + ((value - fixedPoint[axis]) * this.#zoom) / zoom,
    );
    this.#zoom = zoom;
    this.draw();
  }

  set brightness(gain) {
    this.canvas.style.filter = gain === 1 ? "" : `brightness(${gain})`;
  }

  // Call `move` on each pointer movement until the button is released, and then call `end`.
  trackPointer(event, move, end = () => {}) {
    this.viewport.setPointerCapture(event.pointerId);
    const controller = new AbortController();
    const handleRelease = () => {
      controller.abort();
      end();
    };
    this.viewport.addEventListener("pointermove", move, { signal: controller.signal });
    this.viewport.addEventListener("lostpointercapture", handleRelease, { signal: controller.signal });
  }

  pan(event) {
    const anchor = this.getImagePoint(event);
    this.trackPointer(event, (moveEvent) => {
      const current = this.getImagePoint(moveEvent);
      this.#centre = this.#centre.map((value, axis) => value + anchor[axis] - current[axis]);
      this.draw();
    });
  }

  #paint() {
    const { canvas, viewport } = this;
    const [width, height] = [viewport.clientWidth, viewport.clientHeight].map((side) =>
      Math.round(side * devicePixelRatio),
    );
    if (canvas.width !== width || canvas.height !== height) [canvas.width, canvas.height] = [width, height];
    const context = canvas.getContext("2d", { alpha: false });
    context.fillRect(0, 0, width, height);
    if (!this.image) return;
    const edges = this.#box.map((edge) => edge - 0.5);
    const [left, top, right, bottom] = this.toScreen([edges.slice(0, 2), edges.slice(2)]).flat();
    context.drawImage(
      this.image,
      ...[left, top, right - left, bottom - top].map((side) => side * devicePixelRatio),
    );
  }

  draw() {
    this.#paint();
    const { walls = {}, confidence = {}, closed } = (this.image && this.contours) || {};
    const lines = Object.entries(walls)
      .reverse()
      .flatMap(([name, points]) => {
        const segments = buildSplineSegments(this.toScreen(points), closed);
        const isInferred = (index) =>
          confidence[name]?.[index] + confidence[name]?.[(index + 1) % points.length] <
          2 * MIN_VISIBLE_CONFIDENCE;
        return [false, true].map((dashed) => {
          const d = segments.filter((_, index) => isInferred(index) === dashed).join("");
          return createSvg("path", { class: `wall ${name}${dashed ? " inferred" : ""}`, d });
        });
      });
    this.layer.replaceChildren(...lines, ...(this.buildOverlay() ?? []));
  }
}
