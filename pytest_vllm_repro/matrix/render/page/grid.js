// The heat map.

const MOST_WORDY_COLUMNS = 30;
const grid = byId("grid");
let shown = {};

function drawGrid() {
  const { lines, columns, untested, onOtherHardware } = visible();
  drawHidden(untested, onOtherHardware);
  const layout = view.by === "card" ? "card" : view.group;
  const same = (now, before) => now.length === before?.length && now.every((item, index) => item === before[index]);
  if (layout === shown.layout && same(lines, shown.lines) && same(columns, shown.columns)) return;

  const isNewWidth = layout !== shown.layout || !same(columns, shown.columns);
  const headings = layout === "card" ? data.boards : columns;
  shown = { lines, columns, layout, headings, dense: headings.length > MOST_WORDY_COLUMNS };
  const bodies = layout === "card" ? [bodyByCard()] : bodiesByRelease(layout === "case");
  shown.rows = bodies.flatMap((body) => [...body.rows].filter((row) => row.places));
  grid.className = shown.dense ? "dense" : layout === "card" ? "by-card" : "";
  grid.style.setProperty("--columns", lines.length ? headings.length : 1);
  const nothing = untested.length ? "No result matches these filters." : "Nothing matches these filters.";
  grid.replaceChildren(...(lines.length ? [drawHead(), ...bodies] : [element("caption", {}, nothing)]));
  const rows = layout === "card" ? data.rows.length : LINES.filter((line) => line.applies).length;
  byId("shown").textContent = `${shown.rows.length} of ${rows} rows, ${columns.length} of ${COLUMNS.length} builds`;
  if (!lines.length) return;
  shown.rows[0].lastChild.tabIndex = 0;
  headObserver.disconnect();
  headObserver.observe(grid.tHead.rows[0].cells[0]);
  // Most readers come for the newest releases.
  if (isNewWidth) byId("scroller").scrollLeft = layout === "card" ? 0 : grid.scrollWidth;
}

function drawHidden(untested, onOtherHardware) {
  const button = (text, values) => element("button", { type: "button", className: "link", onclick: () => change(values) }, text);
  const unknown = new Set(untested.map((line) => line.row)).size;
  const notes = [
    unknown && element("p", {}, `${counted(unknown, "more case")} had no fair trial here. Untested does not mean unaffected. `, button("Show all", { only: "" })),
    onOtherHardware && element("p", {}, `${counted(onOtherHardware, "more case")} would match on other hardware. `, button("Show all hardware", { hardware: ALL })),
  ];
  byId("hidden-rows").replaceChildren(...notes.filter(Boolean));
}

function bodiesByRelease(byCase) {
  const groups = new Map((byCase ? data.rows : data.boards).map((key) => [key, []]));
  for (const line of shown.lines) groups.get(byCase ? line.row : line.board).push(line);
  return [...groups.values()].filter((group) => group.length).map((group) => {
    const rows = group.map((line) => {
      const history = line.row.kind === "plain" ? "plain test" : [line.history, line.held].filter(Boolean).join("; ");
      const places = shown.columns.map((column) => ({ line, column }));
      return drawRow(byCase ? line.board.label : line.row.id, line.row, history, places);
    });
    return element("tbody", {}, byCase ? groupHeading(group[0].row.id, group[0].row.title) : groupHeading(group[0].board.label, group[0].board.devices), ...rows);
  });
}

// Each cell stands for the newest of the builds with the worst verdict on that card.
function bodyByCard() {
  const worst = (line) => {
    const rank = (column) => STATES.indexOf(cellAt(line, column).state);
    return { line, column: shown.columns.reduce((found, column) => (rank(column) <= rank(found) ? column : found)) };
  };
  const rows = [...new Set(shown.lines.map((line) => line.row))].sort((one, other) => data.rows.indexOf(one) - data.rows.indexOf(other));
  const drawn = rows.map((row) => drawRow(row.id, row, row.title, LINES.filter((line) => line.row === row).map(worst)));
  return element("tbody", {}, groupHeading("By card", "the worst verdict in the chosen builds"), ...drawn);
}

// Keeps the group headings, and a cell that is scrolled to, clear of the sticky headers.
const headObserver = new ResizeObserver(([{ target }]) => {
  byId("scroller").style.setProperty("--head-height", `${target.offsetHeight - 1}px`);
  byId("scroller").style.setProperty("--head-width", `${target.offsetWidth}px`);
});

function drawHead() {
  const headings = shown.headings.map(({ label, kind = "" }) => element("th", { scope: "col", className: kind, title: label }, element("span", {}, label)));
  return element("thead", {}, element("tr", {}, element("th", { scope: "col" }, shown.layout === "case" ? "Hardware" : "Case"), ...headings));
}

function groupHeading(name, more) {
  const text = element("span", { className: "muted" }, element("b", {}, name), " ", more);
  return element("tr", {}, element("th", { scope: "rowgroup", colSpan: shown.headings.length + 1 }, text));
}

function drawRow(name, { title, affects, claimed }, history, places) {
  const claim = affects && `claims ${affects}`;
  const notes = shown.dense ? [] : [element("small", { className: "history" }, history), element("small", {}, claim)];
  const heading = element("th", { scope: "row", title: [name, title, history, claim].filter(Boolean).join("\n") }, element("b", {}, name), ...notes);
  const row = element("tr", { places }, heading);
  for (const { line, column } of places) {
    const byCard = shown.layout === "card";
    const build = byCard && line.cells[column.index] ? column.label : "";
    const cell = blankCell(cellAt(line, column), build, !byCard && claimed.includes(column.index)).cloneNode(true);
    const other = !byCard && elsewhere(line, column);
    if (other) {
      const { state } = cellAt(other, column);
      cell.classList.add("elsewhere");
      cell.textContent = shown.dense ? `(${state.sign})` : `not run\n(${state.sign} ${other.board.label.replace(/ \(.*/, "")})`;
      cell.ariaLabel += `; ${onOther(other, column)}`;
    }
    row.append(cell);
  }
  return row;
}

// A large map has tens of thousands of cells but few kinds of them, and cloning is the fastest way to make one.
const blankCells = new Map();

function blankCell(cell, build, isClaimed) {
  const { state, tally, stale, doubtful } = cell;
  const key = `${state.name} ${tally} ${stale} ${doubtful} ${shown.dense} ${isClaimed} ${build}`;
  if (!blankCells.has(key)) {
    const marks = (doubtful ? "?" : "") + (stale ? "*" : "");
    const text = shown.dense ? state.sign + marks : `${state.name}\n${state.sign} ${build || tally}`.trim() + marks;
    const className = [state.className, stale && "stale", isClaimed && "claimed"].filter(Boolean).join(" ");
    const ariaLabel = [describe(cell), build, isClaimed && data.words.claimed].filter(Boolean).join("; ");
    blankCells.set(key, element("td", { className, ariaLabel }, text));
  }
  return blankCells.get(key);
}

const placeOf = (cell) => cell.parentElement.places[cell.cellIndex - 1];

function cellOf({ line, column }) {
  const isIt = (place) => place.line === line && place.column === column;
  const row = shown.rows.find(({ places }) => places[0].line.row === line.row && places.some(isIt));
  return row?.cells[row.places.findIndex(isIt) + 1];
}

// The whole map is one stop for the Tab key.
function focusCell(cell) {
  const previous = grid.querySelector("td[tabindex]");
  cell.tabIndex = 0;
  cell.focus({ preventScroll: true });
  if (previous !== cell) previous.removeAttribute("tabindex");
  cell.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function pointAt(cell) {
  for (const heading of grid.querySelectorAll("th.here")) heading.classList.remove("here");
  cell.parentElement.cells[0].classList.add("here");
  grid.tHead.rows[0].cells[cell.cellIndex].classList.add("here");
  const { line, column } = placeOf(cell);
  cell.title = `${line.row.id}\n${column.label} on ${line.board.label}\n${cell.ariaLabel}`;
}

function neighbour(cell, { key, ctrlKey }) {
  const far = ctrlKey ? Infinity : 0;
  const step = {
    ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0],
    PageUp: [-15, 0], PageDown: [15, 0], Home: [-far, -Infinity], End: [far, Infinity],
  }[key];
  if (!step) return undefined;
  const within = (value, low, high) => Math.max(low, Math.min(value, high));
  const row = shown.rows[within(shown.rows.indexOf(cell.parentElement) + step[0], 0, shown.rows.length - 1)];
  return row.cells[within(cell.cellIndex + step[1], 1, shown.headings.length)];
}
