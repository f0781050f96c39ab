// The volume curve, used by both pages.
import { clamp, createSvg } from "./dom.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [58, 20, 22, 24]; // margins in screen pixels

export class Curve {
  #data = null;
  #cursorTime = null;
  #cursor = createSvg("g", { class: "cursor" }, createSvg("line"), createSvg("circle", { r: 4 }));
  #toScreen = null;

  constructor(node) {
    this.node = node;
    new ResizeObserver(() => this.show(this.#data)).observe(node);
  }

  // `data` is { span, times, sizes, unit, beats: [{ ed, es, excluded }], marks: [times] }. Without a unit,
  // the y axis has no labels.
  show(data) {
    this.#data = data;
    this.#toScreen = null;
    const sizes = data?.sizes.filter((size) => size !== null) ?? [];
    if (!sizes.length) return this.node.replaceChildren();
    const { width, height } = this.node.getBoundingClientRect();
    const [low, high, [start, stop]] = [Math.min(...sizes), Math.max(...sizes), data.span];
    const toX = (time) => LEFT + ((time - start) / (stop - start || 1)) * (width - LEFT - RIGHT);
    const toY = (size) => height - BOTTOM - ((size - low) / (high - low || 1)) * (height - TOP - BOTTOM);
    const sizeByTime = new Map(data.times.map((time, index) => [time, data.sizes[index]]));
    this.#toScreen = (time) => [toX(time), toY(sizeByTime.get(time) ?? low), height];
    const scale = [low, high].flatMap((size) => [
      createSvg("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: toY(size), y2: toY(size) }),
      createSvg(
        "text",
        { class: "scale", x: LEFT - 10, y: toY(size) + 4 },
        { mL: `${size.toFixed(0)} mL`, "%": `${((100 * size) / high).toFixed(0)}%` }[data.unit],
      ),
    ]);
    const beats = data.beats.map(({ ed, es, excluded }) => {
      const [[edX, edY], [esX, esY]] = [ed, es].map(this.#toScreen);
      const labels = [
        ["ED", edX, edY - 9],
        ["ES", esX, esY + 17],
      ].filter(() => !excluded && Math.abs(esX - edX) > 8);
      return createSvg(
        "g",
        { class: excluded ? "beat excluded" : "beat" },
        createSvg("rect", { x: Math.min(edX, esX), width: Math.abs(esX - edX), height }),
        ...labels.map(([name, x, y]) => createSvg("text", { x, y }, name)),
      );
    });
    const pathCommands = data.sizes.map((size, index) => {
      if (size === null) return "";
      const startsRun = data.sizes[index - 1] == null;
      return `${startsRun ? "M" : "L"}${toX(data.times[index])},${toY(size)}`;
    });
    const path = createSvg("path", {
      class: data.unit ? "sizes" : "sizes unscaled",
      d: pathCommands.join(""),
    });
    const marks = (data.marks ?? [])
      .map(this.#toScreen)
      .map(([cx, cy]) => createSvg("circle", { class: "mark", cx, cy, r: 5 }));
    this.node.replaceChildren(...beats, ...scale, path, ...marks);
    this.moveCursor(this.#cursorTime);
  }

  moveCursor(time) {
    this.#cursorTime = time;
    if (time === null || !this.#toScreen) return;
    const [x, y, height] = this.#toScreen(time);
    this.#cursor.setAttribute("transform", `translate(${x})`);
    this.#cursor.firstChild.setAttribute("y2", height);
    this.#cursor.lastChild.setAttribute("cy", y);
    if (!this.#cursor.isConnected) this.node.append(this.#cursor);
  }

  getTimeAt(event) {
    const [{ left, width }, [start, stop]] = [this.node.getBoundingClientRect(), this.#data.span];
    return start + clamp((event.clientX - left - LEFT) / (width - LEFT - RIGHT), 0, 1) * (stop - start);
  }
}
