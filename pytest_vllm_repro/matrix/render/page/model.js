"use strict";
// The data that page_data.py packed, and the view, which lives in the address so that links keep it.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

const SIGNS = {
  reproduced: "✕", failed: "!", fixed: "✓", clean: "●", unproven: "○", blocked: "⊘", skipped: "–", "not run": "·",
};
const STATES = data.states.map((state) => ({
  ...state,
  sign: SIGNS[state.name],
  className: state.name.replace(" ", "-"),
  label: state.name === "unproven" ? state.meaning : state.name,
}));
const NOT_RUN = [STATES.findIndex((state) => state.name === "not run"), "", 0, 0];
const fails = ({ name }) => ["reproduced", "failed"].includes(name);
const isFair = ({ name }) => !["blocked", "skipped", "not run"].includes(name);
const named = (choices, wanted) => choices.find(({ label }) => label === wanted);
const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const isNarrow = matchMedia("(max-width: 56rem)");

// Children that are strings become text nodes: nothing from the results is ever parsed as markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// A line is one case on one hardware. A case that needs a GPU does not apply to CPU builds.
const EMPTY_LINE = { cells: {}, outcomes: [], workarounds: [] };
const LINES = data.boards.flatMap((board) =>
  board.rows.map((found, index) => ({ board, row: data.rows[index], applies: Boolean(found), ...(found ?? EMPTY_LINE) })),
);
const hasRun = (line) => Object.keys(line.cells).length > 0;
const fairCells = (board) => board.rows.flatMap((row) => Object.values(row?.cells ?? {})).filter(([state]) => isFair(STATES[state])).length;
const USUAL_BOARD = data.boards.reduce((most, board) => (fairCells(board) > fairCells(most) ? board : most));
const ALL = "all";
const COLUMNS = data.columns.map((column, index) => ({ ...column, index }));

function cellAt(line, column) {
  const [state, tally, stale, doubtful, lead] = line.cells[column.index] ?? NOT_RUN;
  return { state: STATES[state], tally, stale, doubtful, lead };
}

// A bug that needs no particular card has its result from the best-measured hardware that ran it, where this one did not.
const BOARDS_BY_RESULTS = data.boards.toSorted((one, other) => fairCells(other) - fairCells(one));

function elsewhere(line, column) {
  if (!line.row.onAnyCard || !line.applies || line.cells[column.index]) return undefined;
  line.others ??= BOARDS_BY_RESULTS.map((board) => LINES.find((other) => other.board === board && other.row === line.row));
  return line.others.find((other) => isFair(cellAt(other, column).state));
}

const onOther = (other, column) => `${cellAt(other, column).state.name} on ${other.board.label}`;

function outcomesAt(line, column) {
  return line.outcomes.flatMap((outcomes, index) => {
    if (!outcomes[column.index]) return [];
    const [state, tally, stale, doubtful, ...rest] = outcomes[column.index];
    const [why, frames, maskedBy, notes, command, devices, run, evidence, unrun, options] = rest.slice(0, 10).map((text) => data.texts[text]);
    const [time, seconds, log] = rest.slice(10);
    const test = line.row.tests[index];
    return { test, state: STATES[state], tally, stale, doubtful, why, frames, maskedBy, notes, command, devices, run, evidence, unrun, options, time, seconds, log: log || undefined };
  });
}

function describe({ state, tally, stale, doubtful }) {
  const marks = [doubtful && data.marks.doubtful, stale && data.marks.stale];
  return [`${state.label} ${tally}`.trim(), ...marks].filter(Boolean).join("; ");
}

const FILTERS = ["q", "kind", "from", "to", "group", "only"];
const view = {};

function readAddress() {
  const found = new URLSearchParams(location.hash.slice(1));
  for (const name of [...FILTERS, "hardware", "run", "target", "uses", "by", "case", "on", "build"]) view[name] = found.get(name) ?? "";
}

function writeAddress(newEntry) {
  const hash = new URLSearchParams(Object.entries(view).filter(([, value]) => value));
  history[newEntry ? "pushState" : "replaceState"](null, "", `#${hash}`);
}

function chosenBoards() {
  return view.hardware === ALL ? data.boards : [named(data.boards, view.hardware) ?? USUAL_BOARD];
}
