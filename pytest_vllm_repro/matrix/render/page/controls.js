// Filters, the legend, keys, and the first drawing.

const FIELDS = ["q", "hardware", "run", "target", "kind", "from", "to", "group"];
const KINDS = { release: "Releases", nightly: "Nightlies", other: "Others" };

function draw() {
  for (const name of FIELDS) {
    const value = view[name] || (name === "hardware" ? USUAL_BOARD.label : "");
    if (byId(name).value !== value) byId(name).value = value;
  }
  for (const button of byId("legend").querySelectorAll("button")) button.ariaPressed = view.only.split(",").includes(button.value);
  for (const button of byId("by").children) button.ariaPressed = button.value === view.by;
  byId("reset").hidden = FILTERS.every((name) => !view[name]);
  byId("group").parentElement.hidden = view.hardware !== ALL || view.by === "card";
  drawServer();
  drawAnswers();
  drawGrid();
  drawDetail();
}

// A link may name hardware, a build or a case that this page does not have.
function dropUnknown() {
  const isOffered = (name) => [...byId(name).options].some(({ value }) => value === view[name]);
  const known = { build: named(COLUMNS, view.build), on: named(data.boards, view.on), case: data.rows.some(({ id }) => id === view.case) };
  for (const name of FIELDS.slice(1)) known[name] = isOffered(name);
  const unknown = Object.keys(known).filter((name) => view[name] && !known[name]);
  const values = [...new Set(unknown.map((name) => `“${view[name]}”`))].join(", ");
  byId("notice").textContent = values && `The link names ${values}, for which this page has no results. That part of it was left out.`;
  for (const name of unknown) view[name] = "";
}

// The theme is the reader's own, so it stays out of the address. A browser may refuse to store it.
function addTheme() {
  const field = byId("theme");
  const show = () => (document.documentElement.dataset.theme = field.value);
  field.addEventListener("input", show);
  try {
    field.value = localStorage.getItem("theme") ?? "";
    field.addEventListener("input", () => localStorage.setItem("theme", field.value));
  } catch {}
  show();
}

function change(values, newEntry = true) {
  Object.assign(view, values);
  byId("notice").textContent = "";
  writeAddress(newEntry);
  draw();
}

function toggleState(name) {
  const states = new Set(view.only.split(",").filter(Boolean));
  if (!states.delete(name)) states.add(name);
  change({ only: [...states].join(",") });
}

function addLegend() {
  const cells = LINES.flatMap((line) => Object.values(line.cells));
  const present = new Set(cells.map(([state]) => STATES[state]));
  if (cells.length < LINES.length * COLUMNS.length) present.add(STATES[NOT_RUN[0]]);
  for (const state of STATES.filter((state) => present.has(state))) {
    const sign = element("span", { className: `badge ${state.className}`, ariaHidden: true }, state.sign);
    const properties = { type: "button", value: state.name, title: state.meaning, onclick: () => toggleState(state.name) };
    byId("legend").append(element("button", properties, sign, state.label));
  }
  if (data.rows.some(({ claimed }) => claimed.length)) byId("legend").append(element("span", { className: "claimed" }, data.words.claimed));
  if (cells.some(([, , stale]) => stale)) byId("legend").append(element("span", {}, `* ${data.marks.stale}`));
  if (cells.some(([, , , doubtful]) => doubtful)) byId("legend").append(element("span", {}, `? ${data.marks.doubtful}`));
}

function addFilters() {
  const newestFirst = COLUMNS.toReversed();
  for (const [name, choices] of [["hardware", data.boards], ["run", newestFirst], ["target", newestFirst], ["from", COLUMNS], ["to", COLUMNS]]) {
    byId(name).append(...choices.map(({ label }) => new Option(label, label)));
  }
  const kinds = Object.keys(KINDS).filter((kind) => COLUMNS.some((column) => column.kind === kind));
  byId("kind").append(...kinds.map((kind) => new Option(KINDS[kind], kind)));
  byId("kind").parentElement.hidden = kinds.length < 2;
  for (const button of byId("by").children) button.onclick = () => change({ by: button.value });
  for (const name of FIELDS) byId(name).addEventListener("input", ({ target }) => change({ [name]: target.value }, name !== "q"));
  byId("reset").onclick = () => {
    change(Object.fromEntries(FILTERS.map((name) => [name, ""])));
    byId("q").focus();
  };
}

function onCell(type, handle) {
  grid.addEventListener(type, (event) => event.target.matches("td") && handle(event.target, event));
}

function onGridKey(cell, event) {
  if (event.altKey || event.metaKey) return;
  const next = neighbour(cell, event);
  if (next && detail.hidden) {
    focusCell(next);
  } else if (next) {
    openDetail(placeOf(next), false);
  } else if (event.key === "Enter" || event.key === " ") {
    openDetail(placeOf(cell));
  } else {
    return;
  }
  event.preventDefault();
}

function followAddress() {
  readAddress();
  dropUnknown();
  draw();
  if (selected()) focusSelected();
}

addTheme();
addLegend();
addServer();
addFilters();
onCell("click", (cell) => openDetail(placeOf(cell)));
onCell("mouseover", pointAt);
onCell("focusin", pointAt);
onCell("keydown", onGridKey);
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !detail.hidden) closeDetail();
  if (event.key === "/" && event.target !== byId("q")) {
    event.preventDefault();
    byId("q").focus();
  }
});
isNarrow.addEventListener("change", coverPage);
addEventListener("hashchange", followAddress);
followAddress();
