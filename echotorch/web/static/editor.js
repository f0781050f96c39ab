// Contour editing for one frame: by dragging, with the keyboard, or by tracing a new endocardium.
import { clamp, getElement, createSvg } from "./dom.js";

const HIT_RADIUS = 14; // screen pixels: the maximum distance from a wall at which a drag selects it
const DRAG_SIGMA = 1.4; // in landmarks: the standard deviation of the Gaussian weights of a drag
// Below this fraction of the original thickness, a drag also moves the opposite contour.
const MIN_THICKNESS_FRACTION = 0.3;
const PROMPTS = ["Click one hinge of the mitral valve", "Click the apex", "Click the other hinge"];

const subtract = (a, b) => a.map((value, axis) => value - b[axis]);
const addScaled = (a, b, scale = 1) => a.map((value, axis) => value + scale * b[axis]);
const dot = (a, b) => a[0] * b[0] + a[1] * b[1];

// Return the walls with landmark `index` of wall `name` moved by `shift`, and its neighbours by Gaussian-
// weighted fractions of it.
function dragLandmark({ walls, closed }, { name, index }, shift, isSinglePoint) {
  const count = walls[name].length;
  const getWeight = (pointIndex) => {
    const indexDistance = Math.min(
      Math.abs(pointIndex - index),
      closed ? count - Math.abs(pointIndex - index) : count,
    );
    return isSinglePoint ? +(indexDistance === 0) : Math.exp(-0.5 * (indexDistance / DRAG_SIGMA) ** 2);
  };
  const moved = {
    ...walls,
    [name]: walls[name].map((point, pointIndex) => addScaled(point, shift, getWeight(pointIndex))),
  };
  const oppositeName = { endocardium: "epicardium", epicardium: "endocardium" }[name];
  const isHinge = !closed && name === "endocardium" && index % (count - 1) === 0;
  if (oppositeName) {
    moved[oppositeName] = walls[oppositeName].map((point, pointIndex) => {
      const [before, after] = [
        subtract(point, walls[name][pointIndex]),
        subtract(point, moved[name][pointIndex]),
      ];
      const thicknessDeficit = Math.max(
        MIN_THICKNESS_FRACTION - dot(after, before) / (dot(before, before) || 1),
        0,
      );
      return isHinge
        ? addScaled(point, shift, getWeight(pointIndex))
        : addScaled(point, before, thicknessDeficit);
    });
  }
  if (moved.atrium)
    moved.atrium = [moved.endocardium[0], ...moved.atrium.slice(1, -1), moved.endocardium.at(-1)];
  return moved;
}

// Return the distance from `position` to the segment, and the fraction along it of the nearest point.
function projectOntoSegment(position, from, to) {
  const [direction, offset] = [subtract(to, from), subtract(position, from)];
  const fraction = clamp(dot(offset, direction) / (dot(direction, direction) || 1), 0, 1);
  return [Math.hypot(...addScaled(offset, direction, -fraction)), fraction];
}

export class Editor {
  selected = null; // { name, index } of the landmark that the keyboard moves
  dragging = false;
  #trace = null; // { points, maxPointCount } while an endocardium is being traced
  #pendingMove = null;

  // `onBegin()` pauses playback, `onChange(walls)` previews an edit in progress, and `onCommit(walls)` saves
  // it.
  constructor(player, { onBegin, onChange, onCommit }) {
    this.player = player;
    this.onBegin = onBegin;
    this.onChange = onChange;
    this.onCommit = onCommit;
    const { viewport } = player;
    viewport.onpointerdown = (event) => this.#handlePointerDown(event);
    viewport.onpointermove = (event) =>
      viewport.classList.toggle("grabbable", !this.#trace && !!this.#findNearestLandmark(event));
    viewport.ondblclick = () => this.finishTrace();
  }

  get drawing() {
    return this.#trace !== null;
  }

  #findNearestLandmark(event) {
    const { walls = {}, closed } = (this.player.image && this.player.contours) || {};
    const position = this.player.getScreenPosition(event);
    let [nearest, minDistance] = [null, HIT_RADIUS];
    for (const [name, wall] of Object.entries(walls)) {
      const points = this.player.toScreen(wall);
      points.slice(closed ? 0 : 1).forEach((_, pointIndex) => {
        const [distance, fraction] = projectOntoSegment(
          position,
          points[pointIndex],
          points[(pointIndex + 1) % points.length],
        );
        if (distance < minDistance) {
          nearest = { name, index: (pointIndex + Math.round(fraction)) % points.length };
          minDistance = distance;
        }
      });
    }
    const isSharedHinge = nearest?.name === "atrium" && nearest.index % (walls.atrium.length - 1) === 0;
    return isSharedHinge ? { ...nearest, name: "endocardium" } : nearest;
  }

  #handlePointerDown(event) {
    const { player } = this;
    if (event.button === 0 && this.#trace) return this.#addTracePoint(player.getImagePoint(event));
    if (event.button !== 0 || !this.#findNearestLandmark(event)) return player.pan(event);
    this.flush();
    this.selected = this.#findNearestLandmark(event);
    this.dragging = true;
    this.onBegin();
    const [contours, selected, start] = [player.contours, this.selected, player.getImagePoint(event)];
    let walls = null;
    const move = (moveEvent) => {
      if (!walls && Math.hypot(moveEvent.clientX - event.clientX, moveEvent.clientY - event.clientY) < 2)
        return;
      const shift = subtract(player.getImagePoint(moveEvent), start);
      walls = dragLandmark(contours, selected, shift, moveEvent.shiftKey);
      this.onChange(walls);
    };
    player.trackPointer(event, move, () => {
      this.dragging = false;
      if (walls) this.onCommit(walls);
    });
  }

  // Move the selection by `wallOffset` walls and `landmarkOffset` landmarks.
  moveSelection(wallOffset, landmarkOffset) {
    const { contours } = this.player;
    if (!contours) return;
    const names = Object.keys(contours.walls);
    const count = contours.walls.endocardium.length;
    const { name, index } = this.selected ?? { name: names.at(-wallOffset), index: count >> 1 };
    this.selected = {
      name: names[(names.indexOf(name) + wallOffset) % names.length],
      index: (index + landmarkOffset + count) % count,
    };
    this.onBegin();
  }

  // Move the selected landmark by `step` screen pixels. Moves less than 350 ms apart are committed as one
  // edit.
  moveLandmark(step) {
    const { player } = this;
    if (!this.selected || !player.contours) return this.moveSelection(0, 0);
    const shift = subtract(player.fromScreen(step), player.fromScreen([0, 0]));
    const walls = dragLandmark(player.contours, this.selected, shift, false);
    clearTimeout(this.#pendingMove?.timer);
    this.#pendingMove = { walls, timer: setTimeout(() => this.flush(), 350) };
    this.onBegin();
    this.onChange(walls);
  }

  get busy() {
    return this.dragging || this.#pendingMove !== null;
  }

  flush() {
    if (!this.#pendingMove) return;
    const { walls, timer } = this.#pendingMove;
    clearTimeout(timer);
    this.#pendingMove = null;
    this.onCommit(walls);
  }

  // Start tracing a new endocardium of at most `maxPointCount` points.
  startTrace(maxPointCount) {
    this.#setTrace({ points: [], maxPointCount });
    this.onBegin();
  }

  #setTrace(trace) {
    this.#trace = trace;
    const freehandPrompt = "Click along the endocardium, from hinge to hinge; Enter ends it";
    getElement("hint").textContent = trace
      ? `${trace.maxPointCount === 3 ? PROMPTS[trace.points.length] : freehandPrompt}. Esc cancels.`
      : "";
    this.player.viewport.classList.toggle("drawing", !!trace);
    this.player.draw();
  }

  #addTracePoint(point) {
    const { points, maxPointCount } = this.#trace;
    if (!points.length || Math.hypot(...subtract(point, points.at(-1))) > 1) points.push(point);
    if (points.length === maxPointCount) this.finishTrace();
    else this.#setTrace(this.#trace);
  }

  finishTrace() {
    const points = this.#trace?.points ?? [];
    if (points.length < 3) return;
    this.#setTrace(null);
    this.onCommit({ endocardium: points });
  }

  cancel() {
    this.selected = null;
    this.#setTrace(null);
  }

  // Return the SVG overlay: the trace in progress, or else the landmark handles.
  buildHandles() {
    const { player, selected } = this;
    if (this.#trace) {
      const points = player.toScreen(this.#trace.points);
      const circles = points.map(([cx, cy]) => createSvg("circle", { class: "point", cx, cy, r: 4 }));
      return [createSvg("polyline", { class: "trace", points: points.join(" ") }), ...circles];
    }
    return Object.entries(player.contours?.walls ?? {})
      .reverse()
      .flatMap(([name, wall]) =>
        player.toScreen(wall).map(([cx, cy], index) => {
          const isSelected = selected?.name === name && selected.index === index;
          const isHingeOrApex =
            name === "endocardium" && !player.contours.closed && index % (wall.length >> 1) === 0;
          return createSvg("circle", {
            class: `point ${name}${isSelected ? " selected" : ""}`,
            cx,
            cy,
            r: isSelected || isHingeOrApex ? 4.5 : 2.5,
          });
        }),
      );
  }
}
