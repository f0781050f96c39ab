// The side panel: a loop's measures, beats and settings, and the conditions for accepting it.
import { capitalize, createHtml, getElement } from "./dom.js";
import { formatInterval, getStatusTag } from "./worklist.js";

const showList = (id, texts) =>
  getElement(id).replaceChildren(...texts.map((text) => createHtml("li", {}, capitalize(text))));

export function showMeasures(id, measures) {
  getElement(id).replaceChildren(
    ...measures.flatMap(([label, value]) => [createHtml("dt", {}, label), createHtml("dd", {}, value)]),
  );
  getElement(id).classList.remove("stale");
}

// `loop` may be a work-list row, if the loop cannot be opened.
export function showSummary(loop) {
  const [className, text] = getStatusTag(loop) ?? ["", "Automatic"];
  const fraction = loop.ejection_fraction;
  Object.assign(getElement("status"), { className: `tag ${className}`, textContent: text });
  getElement("fraction").textContent =
    fraction != null ? `${fraction.toFixed(0)}%` : loop.reasons.length ? "Not measured" : "–";
  getElement("fraction").classList.toggle("none", loop.reasons.length > 0);
  getElement("interval").textContent = loop.interval ? `90% interval ${formatInterval(loop.interval)}` : "";
  showList("reasons", loop.reasons);
  showList("notes", loop.notes ?? []);
  showMeasures("measures", loop.measures ?? []);
}

export function showBeats(loop, { goTo, excludeBeat, restoreBeat }) {
  const createButton = (text, onclick, className = "borderless") =>
    createHtml("button", { class: className, onclick }, text);
  const measuredRows = loop.beats.map((beat) =>
    createHtml(
      "p",
      {},
      createButton(`ED ${beat.ed}`, () => goTo(beat.ed)),
      createButton(`ES ${beat.es}`, () => goTo(beat.es)),
      createHtml("span", {}, beat.fraction == null ? "" : `${beat.fraction.toFixed(0)}%`),
      loop.beats.length > 1 && createButton("Leave out", () => excludeBeat(beat), "borderless muted"),
    ),
  );
  const excludedRows = loop.edits.left_out.map((frame) =>
    createHtml(
      "p",
      { class: "muted" },
      createHtml("span", {}, `Left out at frame ${frame}`),
      createButton("Put back", () => restoreBeat(frame)),
    ),
  );
  getElement("beats").replaceChildren(...measuredRows, ...excludedRows);
  getElement("find").hidden = loop.edits.ed === null && !loop.edits.beats.length;
}

export function showSettings(loop) {
  for (const id of ["view", "mirrored", "apex_down"]) getElement(id).value = loop[id] ?? "";
  getElement("pane").value = loop.pane ?? "";
  ["undo", "redo"].forEach((name, index) => {
    document.querySelector(`[data-command=${name}]`).classList.toggle("muted", !loop.history_lengths[index]);
  });
}

// `beat` is the beat to confirm. `isChecked(frame)` returns whether that frame's contours are traced or
// confirmed.
export function showSignOff(loop, beat, isChecked, confirm) {
  const canAccept =
    !loop.blocking_reasons.length &&
    (!loop.unreliable || loop.beats.some(({ ed, es }) => isChecked(ed) && isChecked(es)));
  const createConfirmButton = (name, frame) =>
    createHtml(
      "button",
      {
        class: isChecked(frame) ? "success" : "",
        onclick: () => confirm(frame),
        "data-key": isChecked(frame) ? null : "C",
      },
      isChecked(frame) ? `✓ ${name} ${frame}` : `Confirm ${name}`,
    );
  const buildInstructions = () => {
    if (loop.sign_off) return [];
    if (loop.blocking_reasons.length) {
      const text = `Before it can be accepted: ${loop.blocking_reasons.join("; ")}.`;
      return [createHtml("p", { class: "muted" }, text)];
    }
    if (!loop.unreliable) return [];
    const text = `To accept it as a ${loop.view.toUpperCase()} view, correct or confirm both contours.`;
    const buttons = [createConfirmButton("ED", beat.ed), createConfirmButton("ES", beat.es)];
    return [createHtml("p", { class: "muted" }, text), createHtml("p", { class: "buttons" }, ...buttons)];
  };
  getElement("checks").replaceChildren(...buildInstructions());
  getElement("accept").disabled = !canAccept;
  getElement("accept").hidden = getElement("reject").hidden = !!loop.sign_off;
  getElement("reopen").hidden = !loop.sign_off;
}
