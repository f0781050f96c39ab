// The live page. The server delays each response until its render throttle allows a new image.
import { Curve } from "./curve.js";
import { capitalize, createHtml, getElement, loadImage } from "./dom.js";
import { Player } from "./player.js";

const player = new Player(getElement("viewport"));
const curve = new Curve(getElement("curve"));
let renderedBeats = "";

async function showState(state) {
  player.image = state.image ? await loadImage(state.image) : null;
  player.contours = state.contours;
  if (state.box) player.setGeometry(state);
  player.draw();
  curve.show(state.curve);
  for (const id of ["state", "fraction", "latency", "frames"]) getElement(id).textContent = state[id] || "–";
  getElement("interval").textContent = state.interval ?? "";
  getElement("reasons").textContent = capitalize(state.reasons ?? "");
  getElement("state").className = state.ended ? "" : state.reliable ? "success" : "warning";
  getElement("throttled").hidden = !state.throttled;
  getElement("running").hidden = !!state.ended;
  if (state.ended) getElement("fraction-label").textContent = "Median single-plane EF of all beats";
  getElement("summary").replaceChildren(...(state.summary ?? []).map((line) => createHtml("li", {}, line)));
  if (renderedBeats === String(state.beats)) return;
  renderedBeats = String(state.beats);
  const rows = (state.beats ?? []).map((beat) =>
    createHtml("tr", {}, ...beat.map((text) => createHtml("td", {}, text))),
  );
  getElement("beats").replaceChildren(...rows);
}

async function pollState() {
  try {
    const state = await (await fetch("state")).json();
    await showState(state);
    // A hidden tab receives no animation frames, so it stops polling and costs the stream nothing.
    if (!state.ended) requestAnimationFrame(pollState);
  } catch {
    getElement("state").textContent = "The stream has ended";
    getElement("state").className = "";
    setTimeout(pollState, 2000);
  }
}

pollState();
