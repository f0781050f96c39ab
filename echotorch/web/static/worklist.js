// The work list. It is virtualised: only the visible rows are in the DOM, so rendering time is independent of
// its length.
import { capitalize, createHtml, getElement } from "./dom.js";
import { requestJson } from "./requests.js";

const ROW_HEIGHT = 56;
const isPending = (row) => !row.sign_off && row.status !== "failed";
const FILTERS = {
  All: () => true,
  "To do": isPending,
  Measured: (row) => row.status === "measured",
  Declined: (row) => row.status === "declined" && !row.sign_off,
  Failed: (row) => row.status === "failed",
  Accepted: (row) => row.sign_off === "accepted",
  Rejected: (row) => row.sign_off === "rejected",
};

export const formatInterval = (interval) => interval.map((end) => end.toFixed(0)).join("–");

export function getStatusTag({ status, review, sign_off }) {
  if (sign_off) return [sign_off, sign_off === review ? capitalize(sign_off) : "Edited, accepted"];
  if (review === "edited") return [review, "Edited"];
  return { declined: [status, "Declined"], failed: [status, "Failed"] }[status];
}

function describeRow(row) {
  const fraction = row.ejection_fraction == null ? "" : `EF ${row.ejection_fraction.toFixed(0)}%`;
  const measured = [
    row.view?.toUpperCase(),
    fraction + (row.interval ? ` (${formatInterval(row.interval)})` : ""),
  ];
  const details =
    row.status === "waiting"
      ? ["Fitting…"]
      : row.status === "measured"
        ? measured
        : [capitalize(row.reasons.join("; "))];
  return [row.name.includes(row.study) ? "" : row.study, ...details].filter(Boolean).join(" · ");
}

export class WorkList {
  current = null;
  #rows = [];
  #filteredRows = [];
  #version = -1;
  #timer = 0;

  constructor(open) {
    getElement("filter").append(...Object.keys(FILTERS).map((name) => createHtml("option", {}, name)));
    getElement("filter").onchange = getElement("search").oninput = () => {
      getElement("list").scrollTop = 0;
      this.#applyFilter();
    };
    getElement("search").onkeydown = ({ key }) => {
      if (key === "Enter") open(this.#filteredRows[0]?.number);
    };
    getElement("rows").onpointerdown = ({ target }) =>
      target.closest(".row") && open(+target.closest(".row").dataset.number);
    getElement("list").onscroll = () => this.#draw();
    new ResizeObserver(() => this.#draw()).observe(getElement("list"));
  }

  // Fetch the changed rows. A fitted row keeps its sort key, so the list is not reordered while the reader
  // works.
  async refresh() {
    const { version, rows } = await requestJson(`list/${this.#version + 1}`);
    this.#version = version;
    for (const row of rows) {
      const previous = this.#rows[row.number];
      const priority =
        previous && (previous.status !== "waiting" || previous.sign_off) ? previous.priority : row.priority;
      this.#rows[row.number] = {
        ...row,
        priority,
        searchText: [row.name, row.study, row.view, ...row.reasons].join("\n").toLowerCase(),
      };
    }
    if (rows.length) this.#applyFilter();
    clearTimeout(this.#timer);
    if (this.#rows.some((row) => row.status === "waiting"))
      this.#timer = setTimeout(() => this.refresh(), 700);
  }

  #applyFilter() {
    const [matchesFilter, query] = [
      FILTERS[getElement("filter").value],
      getElement("search").value.trim().toLowerCase(),
    ];
    this.#filteredRows = this.#rows
      .filter(
        (row) =>
          (matchesFilter(row) || (row.number === this.current && !query)) && row.searchText.includes(query),
      )
      .sort(
        (a, b) =>
          b.priority[0] - a.priority[0] || b.priority[1] - a.priority[1] || b.priority[2] - a.priority[2],
      );
    const doneCount = this.#rows.filter((row) => row.sign_off).length;
    const totalCount = doneCount + this.#rows.filter(isPending).length;
    getElement("count").textContent =
      `${doneCount.toLocaleString("en")} of ${totalCount.toLocaleString("en")} done`;
    getElement("progress").value = doneCount / (totalCount || 1);
    getElement("rows").style.height = `${ROW_HEIGHT * this.#filteredRows.length}px`;
    this.#draw();
  }

  #draw() {
    const first = Math.floor(getElement("list").scrollTop / ROW_HEIGHT);
    const visibleRows = this.#filteredRows.slice(
      first,
      first + Math.ceil(getElement("list").clientHeight / ROW_HEIGHT) + 1,
    );
    getElement("rows").replaceChildren(
      ...visibleRows.map((row, index) => {
        const [tag, selected] = [getStatusTag(row), String(row.number === this.current)];
        const node = createHtml(
          "div",
          {
            class: "row",
            role: "option",
            "aria-selected": selected,
            "data-number": row.number,
            title: `${row.name}\n${describeRow(row)}`,
          },
          createHtml(
            "p",
            { class: "space-between" },
            createHtml("span", { class: "name" }, createHtml("bdi", { dir: "ltr" }, row.name)),
            tag && createHtml("span", { class: `tag ${tag[0]}` }, tag[1]),
          ),
          createHtml("p", { class: "description" }, describeRow(row)),
        );
        node.style.top = `${ROW_HEIGHT * (first + index)}px`;
        return node;
      }),
    );
  }

  get #currentIndex() {
    return this.#filteredRows.findIndex((row) => row.number === this.current);
  }

  getRow(number) {
    return this.#rows[number];
  }

  select(number) {
    this.current = number;
    this.#applyFilter();
    const [list, top] = [getElement("list"), ROW_HEIGHT * this.#currentIndex];
    if (top >= 0)
      list.scrollTop = Math.max(Math.min(list.scrollTop, top), top + ROW_HEIGHT - list.clientHeight);
  }

  // Return the number of the loop that is `step` rows from the current one.
  getNeighbour(step) {
    return this.#filteredRows[this.#currentIndex + step]?.number;
  }

  // Return the number of the next loop without a sign-off, wrapping around at the end.
  findNextPending() {
    const index = this.#currentIndex;
    return [...this.#filteredRows.slice(index + 1), ...this.#filteredRows.slice(0, Math.max(index, 0))].find(
      isPending,
    )?.number;
  }
}
