// The review page: the open loop and the reader's edits. The server saves and refits after each step.
import { bindCommands } from "./commands.js";
import { Curve } from "./curve.js";
import { showBeats, showMeasures, showSettings, showSummary, showSignOff } from "./details.js";
import { capitalize, getElement, createSvg } from "./dom.js";
import { Editor } from "./editor.js";
import { Playback } from "./playback.js";
import { Player } from "./player.js";
import { requestJson } from "./requests.js";
import { WorkList } from "./worklist.js";

const SPEEDS = [1, 0.5, 0.25];
const ARROW_KEY_OFFSETS = [
  [-2, 0],
  [2, 0],
  [0, -2],
  [0, 2],
];

let loop = null; // the server's latest state of the open loop
let drafts = new Map(); // by frame: edited walls that the server has not refitted yet
let confirmed = new Map(); // by frame: the walls at the time of their confirmation
let pendingPhase = {}; // an ED or ES frame that is set while the other is still missing
let lastSignedOff = null;
let showContours = true;
let zoomed = false;
let queue = Promise.resolve();
let pendingRequestCount = 0;
let idleTimer = 0;

const player = new Player(getElement("viewport"));
const curve = new Curve(getElement("curve"));
const list = new WorkList(openLoop);
const playback = new Playback((image) => {
  player.image = image;
  showFrame();
});
const editor = new Editor(player, {
  onBegin: pause,
  onChange(walls) {
    drafts.set(playback.frame, walls);
    showFrame();
  },
  onCommit: saveContours,
});

const getWalls = (frame) =>
  Object.fromEntries(Object.entries(loop.contours.walls).map(([name, frames]) => [name, frames[frame]]));
const isTraced = (frame) => loop.edits.frames.some((tracing) => tracing.frame === frame);
const isChecked = (frame) => isTraced(frame) || confirmed.has(frame);
const getMiddleFrame = ({ ed, es }) => (ed + es) >> 1;
const findNearestBeat = (frame = playback.requestedFrame) =>
  loop.beats.toSorted((a, b) => Math.abs(getMiddleFrame(a) - frame) - Math.abs(getMiddleFrame(b) - frame))[0];

function showMessage(text) {
  getElement("message").textContent = capitalize(text);
  getElement("message").hidden = !text;
}

// Tasks run sequentially, so each request starts from the state that the previous one returned.
function enqueueTask(task) {
  pendingRequestCount++;
  document.body.classList.add("busy");
  queue = queue
    .then(task)
    .catch((error) => showMessage(error.message))
    .then(() => document.body.classList.toggle("busy", --pendingRequestCount > 0));
}

function buildWallLabels() {
  if (!loop.wall_names || !player.contours) return [];
  const wall = player.toScreen(player.contours.walls.epicardium);
  const sides = [wall[4], wall.at(-5)].sort((a, b) => a[0] - b[0]);
  return sides.map(([x, y], side) =>
    createSvg(
      "text",
      { class: "label", x: x + (side ? 14 : -14), y, "text-anchor": side ? "start" : "end" },
      loop.wall_names[side],
    ),
  );
}
player.buildOverlay = () =>
  loop && player.image && !playback.playing ? [...buildWallLabels(), ...editor.buildHandles()] : [];

function showFrame() {
  if (!loop) return;
  const { frame, playing } = playback;
  const { closed, confidence } = loop.contours;
  const areContoursVisible = showContours && !editor.drawing && !loop.blank;
  const frameConfidence = isTraced(frame) ? {} : { endocardium: confidence.endocardium[frame] };
  player.contours = areContoursVisible
    ? { closed, walls: drafts.get(frame) ?? getWalls(frame), confidence: frameConfidence }
    : null;
  player.draw();
  curve.moveCursor(frame);
  const phase = ["ed", "es"].find((name) =>
    [pendingPhase, ...loop.beats].some((beat) => beat[name] === frame),
  );
  getElement("phase").textContent = playing
    ? ""
    : [phase?.toUpperCase(), isTraced(frame) && "edited"].filter(Boolean).join(", ");
  getElement("frame").textContent =
    `Frame ${frame}${loop.times ? ` · ${loop.times[frame].toFixed(2)} s` : ""}`;
  getElement("play").textContent = playing ? "Pause" : "Play";
  getElement("restore").disabled = !isTraced(frame);
}

function showChecks() {
  const beat = loop.beats.find(({ ed, es }) => isChecked(ed) || isChecked(es)) ?? findNearestBeat();
  showSignOff(loop, beat, isChecked, confirmContours);
}

function showLoop(state) {
  const hasMoved = (frame, walls) =>
    String(state.contours.walls.endocardium[frame]) !== String(walls.endocardium);
  loop = state;
  confirmed = new Map([...confirmed].filter(([frame, walls]) => !hasMoved(frame, walls)));
  playback.load(loop);
  player.setGeometry(loop);
  const { sizes } = loop.curve;
  const excludedBeats = loop.edits.left_out.map((frame) => ({
    ed: frame - 1,
    es: frame + 1,
    excluded: true,
  }));
  const marks = loop.edits.frames.map(({ frame }) => frame);
  curve.show({
    ...loop.curve,
    span: [0, sizes.length - 1],
    times: sizes.map((_, frame) => frame),
    beats: [...loop.beats, ...excludedBeats],
    marks,
  });
  showSummary(loop);
  showBeats(loop, { goTo, excludeBeat, restoreBeat });
  showSettings(loop);
  showChecks();
  getElement("strain").classList.add("stale");
  if (loop.status !== "measured") showMeasures("strain", []);
  scheduleIdleTask(loop.edits.frames.length ? 1200 : 200);
}

// Computing the strain and prefetching the next loop would delay a refit, so they run only when the reader is
// idle.
function scheduleIdleTask(delay) {
  const state = loop;
  const task = async () => {
    if (pendingRequestCount || editor.busy) return scheduleIdleTask(delay);
    const { revision, measures } = await requestJson(`loops/${state.number}/strain`);
    if (loop === state && revision === state.revision) showMeasures("strain", measures);
    if (loop === state && !state.history_lengths[0] && list.findNextPending() !== undefined)
      await requestJson(`loops/${list.findNextPending()}`);
  };
  clearTimeout(idleTimer);
  if (state) idleTimer = setTimeout(() => task().catch(() => {}), delay);
}

function applyZoom() {
  const { endocardium, ...others } = getWalls(findNearestBeat()?.ed ?? 0);
  if (zoomed) player.zoomToPoints([endocardium, ...Object.values(others)].flat());
  else player.zoomToImage();
  getElement("zoom").ariaPressed = zoomed;
}

async function loadLoop(number) {
  if (number !== list.current) return; // another loop has been selected meanwhile
  const state = await requestJson(`loops/${number}`).catch((error) => ({ failure: error.message }));
  playback.pause();
  editor.cancel();
  loop = null;
  drafts = new Map();
  confirmed = new Map();
  pendingPhase = {};
  player.image = null;
  getElement("name").textContent = getElement("name").title = list.getRow(number).name;
  getElement("saving").textContent = "";
  history.replaceState(null, "", `#${number}`);
  showMeasures("strain", []);
  for (const section of document.querySelectorAll("aside section:not(:first-child)"))
    section.hidden = !!state.failure;
  if (state.failure) {
    showSummary({ status: "failed", reasons: [state.failure] });
    getElement("phase").textContent = getElement("frame").textContent = "";
    curve.show(null);
    player.draw();
  } else {
    playback.requestedFrame = playback.frame = state.beats[0]?.ed ?? 0;
    showLoop(state);
    applyZoom();
    if (state.blank) showMessage("No picture is shown, since no ultrasound sector was found");
    await playback.goTo(playback.frame);
    if (state.curve.sizes.length > 2 && !matchMedia("(prefers-reduced-motion)").matches) playback.play();
  }
  await list.refresh();
}

function openLoop(number) {
  if (number === undefined) return;
  editor.flush();
  showMessage("");
  list.select(number);
  enqueueTask(() => loadLoop(number));
}

// `buildStep` is called when the task starts. The step is discarded if its loop is no longer open.
function submitStep(buildStep, onSaved = () => {}) {
  const { number } = loop;
  enqueueTask(async () => {
    if (loop?.number !== number) return;
    const pane = loop.edits.pane;
    getElement("saving").textContent = "Saving…";
    try {
      showLoop(await requestJson(`loops/${number}`, { revision: loop.revision, ...buildStep() }));
      getElement("saving").textContent = "Saved";
      showMessage("");
    } catch (error) {
      getElement("saving").textContent = "Not saved";
      if (error.conflict) showLoop(await requestJson(`loops/${number}`));
      showSettings(loop);
      throw error;
    } finally {
      if (pendingRequestCount === 1 && !editor.busy) drafts.clear();
      if (pane === loop.edits.pane) showFrame();
      else playback.goTo(playback.frame).then(applyZoom);
    }
    await list.refresh();
    onSaved();
  });
}

const submitEdit = (change) =>
  submitStep(() => ({ action: "edit", edits: { ...loop.edits, ...change(loop.edits) } }));

function saveContours(walls) {
  const { frame } = playback;
  const containingBeat = loop.beats.find(({ ed, es }) => frame === ed || frame === es);
  submitEdit(({ frames, beats }) => {
    // Also constrain the confirmed frames and this beat's ED and ES, which the refit would otherwise move.
    const tracings = new Map([
      ...confirmed,
      ...frames.map((tracing) => [tracing.frame, tracing]),
      [frame, walls],
    ]);
    return {
      frames: [...tracings].map(([frame, walls]) => ({ ...walls, frame })),
      beats:
        containingBeat && !beats.flat().includes(frame)
          ? [...beats, [containingBeat.ed, containingBeat.es]]
          : beats,
    };
  });
}

function deleteContours() {
  const { frame } = playback;
  if (!isTraced(frame)) return;
  submitEdit((edits) => {
    const frames = edits.frames.filter((item) => item.frame !== frame);
    return { frames, beats: edits.beats.filter((beat) => frames.some((item) => beat.includes(item.frame))) };
  });
}

function pause() {
  playback.pause();
  showFrame();
}

function goTo(frame) {
  if (editor.drawing) editor.cancel();
  if (!editor.dragging) playback.goTo(frame);
}

function goToNext(phase) {
  const frames = loop.beats.map((beat) => beat[phase]);
  const next = frames[frames.indexOf(playback.requestedFrame) + 1] ?? frames[0];
  if (frames.length)
    goTo(!playback.playing && frames.includes(playback.requestedFrame) ? next : findNearestBeat()[phase]);
}

function setPhaseFrame(phase) {
  pause();
  const beat = { ...findNearestBeat(), ...pendingPhase, [phase]: playback.requestedFrame };
  const missingPhase = ["ed", "es"].find(
    (item) => item !== phase && (beat[item] ?? beat[phase]) === beat[phase],
  );
  pendingPhase = missingPhase ? { [phase]: beat[phase] } : {};
  getElement("hint").textContent = missingPhase
    ? `Now go to the ${missingPhase.toUpperCase()} frame, and set it too.`
    : "";
  if (!missingPhase) submitEdit(() => ({ ed: beat.ed, es: beat.es, beats: [], left_out: [] }));
  showFrame();
}

// A contour can be confirmed only while it is displayed, so the first call only seeks to its frame.
function confirmContours(frame) {
  const beat = findNearestBeat(frame);
  if (!playback.playing && playback.frame === frame && player.contours) confirmed.set(frame, getWalls(frame));
  goTo([frame, beat.ed, beat.es].find((candidate) => !isChecked(candidate)) ?? frame);
  showChecks();
}

function excludeBeat(beat) {
  submitEdit(({ left_out }) => ({ left_out: [...left_out, getMiddleFrame(beat)] }));
}

function restoreBeat(frame) {
  submitEdit(({ left_out }) => ({ left_out: left_out.filter((item) => item !== frame) }));
}

function signOff(action) {
  if (loop.sign_off === `${action}ed`) return openLoop(list.findNextPending());
  const { number } = loop;
  submitStep(
    () => ({ action, confirmed: [...confirmed.keys()] }),
    () => {
      lastSignedOff = number;
      if (list.current === number) openLoop(list.findNextPending());
    },
  );
}

function undo() {
  if (loop?.history_lengths[0] || pendingRequestCount > 0 || lastSignedOff === null)
    return loop && submitStep(() => ({ action: "undo" }));
  openLoop(lastSignedOff);
  lastSignedOff = null;
  enqueueTask(undo);
}

// Changing the pane, or switching between short-axis and apical views, invalidates the traced contours.
const setters = {
  view: (view) =>
    submitEdit(() => ({ view, ...((view === "sax") !== loop.contours.closed && { frames: [] }) })),
  pane: (pane) => submitEdit(() => ({ pane: +pane || null, frames: [], beats: [], left_out: [] })),
  mirrored: (value) => submitEdit(() => ({ mirrored: value === "true" })),
  apex_down: (value) => submitEdit(() => ({ apex_down: value === "true" })),
};
for (const [id, set] of Object.entries(setters)) getElement(id).onchange = () => set(getElement(id).value);

function cycleOption(id, step = 1) {
  const values = [...getElement(id).options].filter((option) => !option.hidden).map((option) => option.value);
  const value = values.at((values.indexOf(getElement(id).value) + step) % values.length);
  getElement(id).value = value;
  setters[id](value);
}

function adjustBrightness(steps) {
  getElement("brightness").stepUp(steps);
  player.brightness = 2 ** getElement("brightness").value;
}
getElement("brightness").oninput = () => adjustBrightness(0);

getElement("curve").onpointerdown = (event) => {
  if (!loop) return;
  editor.flush();
  getElement("curve").setPointerCapture(event.pointerId);
  const seek = (moveEvent) => goTo(Math.round(curve.getTimeAt(moveEvent)));
  getElement("curve").onpointermove = seek;
  seek(event);
};
getElement("curve").onlostpointercapture = () => (getElement("curve").onpointermove = null);

function toggleZoom() {
  zoomed = !zoomed;
  applyZoom();
}

function togglePlayback() {
  if (playback.playing) return pause();
  editor.cancel();
  playback.play();
}

function toggleContours() {
  showContours = !showContours;
  getElement("contours").ariaPressed = showContours;
  showFrame();
}

function cycleSpeed() {
  playback.speed = SPEEDS[SPEEDS.indexOf(playback.speed) + 1] ?? 1;
  getElement("speed").textContent = `${playback.speed}×`;
}

function endTrace(isCancelled) {
  if (isCancelled) {
    showMessage("");
    editor.cancel();
  } else {
    editor.finishTrace();
  }
  showFrame();
}

// A command with `always` also runs while no loop is loaded.
const commands = {
  accept: { keys: ["A"], description: "Accept, and go on", run: () => signOff("accept") },
  reject: { keys: ["X"], description: "Reject, and go on", run: () => signOff("reject") },
  reopen: {
    keys: ["O"],
    description: "Reopen: take back accept or reject",
    run: () => loop.sign_off && submitStep(() => ({ action: "reopen" })),
  },
  undo: { keys: ["Z", "Ctrl+Z"], description: "Undo", run: undo, always: true },
  redo: {
    keys: ["Y", "Ctrl+Shift+Z"],
    description: "Redo",
    run: () => submitStep(() => ({ action: "redo" })),
  },
  loops: {
    keys: ["↑", "↓"],
    description: "Previous or next loop",
    run: (keyIndex) => openLoop(list.getNeighbour(keyIndex ? 1 : -1)),
    always: true,
    repeats: true,
  },
  search: {
    keys: ["/"],
    description: "Search the list",
    run: () => getElement("search").select(),
    always: true,
  },
  play: { keys: ["Space"], description: "Play or pause", run: togglePlayback },
  speed: { keys: ["L"], description: "Slow motion", run: cycleSpeed },
  frames: {
    keys: ["←", "→"],
    description: "Previous or next frame",
    run: (keyIndex) => goTo(playback.requestedFrame + (keyIndex ? 1 : -1)),
    repeats: true,
  },
  phaseFrames: {
    keys: ["D", "S"],
    description: "Go to ED or ES, beat by beat",
    run: (keyIndex) => goToNext(keyIndex ? "es" : "ed"),
  },
  zoom: { keys: ["F"], description: "Zoom to the heart, or back", run: toggleZoom },
  zoomStep: {
    keys: ["-", "+", "="],
    description: "Zoom out or in",
    run: (keyIndex) => player.zoomBy(keyIndex ? 1.2 : 1 / 1.2),
    repeats: true,
  },
  brightness: {
    keys: ["[", "]"],
    description: "Darker or brighter",
    run: (keyIndex) => adjustBrightness(keyIndex ? 1 : -1),
    repeats: true,
  },
  contours: { keys: ["H"], description: "Hide or show the contours", run: toggleContours },
  setEd: { keys: ["Shift+D"], description: "This frame is ED", run: () => setPhaseFrame("ed") },
  setEs: { keys: ["Shift+S"], description: "This frame is ES", run: () => setPhaseFrame("es") },
  findBeats: {
    keys: ["Shift+B"],
    description: "Find the beats again",
    run: () => submitEdit(() => ({ ed: null, es: null, beats: [], left_out: [] })),
  },
  excludeBeat: {
    keys: ["B"],
    description: "Leave out this beat",
    run: () => loop.beats.length > 1 && excludeBeat(findNearestBeat()),
  },
  confirm: {
    keys: ["C"],
    description: "Confirm this ED or ES contour",
    run: (_, beat = findNearestBeat()) =>
      beat && confirmContours(playback.requestedFrame === beat.es ? beat.es : beat.ed),
  },
  redraw: {
    keys: ["R"],
    description: "Redraw from hinges and apex",
    run: () => editor.startTrace(loop.contours.closed ? Infinity : 3),
  },
  trace: { keys: ["T"], description: "Trace the endocardium", run: () => editor.startTrace(Infinity) },
  finishTrace: {
    keys: ["Enter", "Esc"],
    description: "End or cancel the tracing",
    run: (keyIndex) => endTrace(keyIndex === 1),
  },
  restore: { keys: ["Backspace"], description: "Drop this frame's edit", run: deleteContours },
  wall: { keys: ["W"], description: "Choose a wall", run: () => editor.moveSelection(1, 0) },
  point: {
    keys: [",", "."],
    description: "Choose a point on it",
    run: (keyIndex) => editor.moveSelection(0, keyIndex ? 1 : -1),
    repeats: true,
  },
  moveLandmark: {
    keys: ["Shift+←", "Shift+→", "Shift+↑", "Shift+↓"],
    description: "Move it",
    run: (keyIndex) => editor.moveLandmark(ARROW_KEY_OFFSETS[keyIndex]),
    repeats: true,
  },
  view: {
    keys: ["V", "Shift+V"],
    description: "Next or previous view",
    run: (keyIndex) => cycleOption("view", keyIndex ? -1 : 1),
  },
  mirrored: { keys: ["M"], description: "Mirrored or standard", run: () => cycleOption("mirrored") },
  apex: { keys: ["U"], description: "Apex up or down", run: () => cycleOption("apex_down") },
  pane: {
    keys: ["P", "Shift+P"],
    description: "Next or previous pane",
    run: (keyIndex) => cycleOption("pane", keyIndex ? -1 : 1),
  },
  help: {
    keys: ["?"],
    description: "These keys",
    run: () => (getElement("help").open ? getElement("help").close() : getElement("help").showModal()),
    always: true,
  },
};

bindCommands(commands, (command, keyIndex) => {
  if (editor.dragging) return;
  if (command !== commands.moveLandmark) editor.flush();
  // Ignore commands while the loaded loop is not the selected one, or no loop is displayed yet.
  if (command.always || (loop && loop.number === list.current)) command.run(keyIndex);
});
addEventListener(
  "beforeunload",
  (event) => (editor.busy || getElement("saving").textContent === "Saving…") && event.preventDefault(),
);
addEventListener("focus", () => list.refresh().catch(() => {}));

enqueueTask(async () => {
  await list.refresh();
  const hashNumber = location.hash.slice(1);
  openLoop(
    /^\d+$/.test(hashNumber) && list.getRow(+hashNumber)
      ? +hashNumber
      : (list.findNextPending() ?? list.getNeighbour(1)),
  );
});
