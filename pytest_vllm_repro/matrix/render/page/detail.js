// The panel that a cell opens.

const detail = byId("detail");

function selected() {
  const line = LINES.find(({ row, board }) => row.id === view.case && board.label === view.on);
  const column = named(COLUMNS, view.build);
  return line && column ? { line, column } : undefined;
}

function drawDetail() {
  const place = selected();
  detail.hidden = !place;
  document.body.classList.toggle("with-detail", Boolean(place));
  coverPage();
  grid.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
  if (!place) return;
  cellOf(place)?.setAttribute("aria-selected", "true");

  const { line, column } = place;
  const cell = cellAt(line, column);
  const [spec, version, id, commit, buildOption] = line.board.builds[column.index] ?? [];
  const outcomes = outcomesAt(line, column);
  const decisive = outcomes.find(({ test }) => test === line.row.tests[cell.lead]);
  const other = elsewhere(line, column);
  const showOther = () => openDetail({ line: other, column });
  const parts = [
    element(
      "header", {},
      element("h2", { id: "detail-heading", tabIndex: -1 }, line.row.id),
      element("div", {}, copyButton("Copy link", () => location.href), element("button", { type: "button", onclick: closeDetail }, "Close")),
    ),
    element("p", {}, element("b", {}, line.row.title), " ", line.row.url ? element("a", { href: line.row.url, rel: "noreferrer" }, line.row.report) : line.row.report),
    element("p", { className: "verdict" }, badge(cell), " ", [cell.state.meaning, cell.doubtful && data.marks.doubtful, cell.stale && data.marks.stale].filter(Boolean).join("; ")),
    other && element("p", { className: "elsewhere" }, "This bug needs no particular card. It was ", element("button", { type: "button", className: "link", onclick: showOther }, onOther(other, column)), "."),
    ...paragraphs("What the case says", line.row.explanation),
    facts({
      Effect: line.row.impact && `It ${line.row.impact}.`,
      Needs: line.row.needs,
      Build: [column.label, spec !== column.label && spec && `spec ${spec}`, id && `id ${id}`].filter(Boolean).join(", "),
      Version: version !== column.label && version,
      Commit: commit,
      Hardware: line.board.label,
      Measured: line.history,
      Claimed: line.row.affects && `The case says that it affects ${line.row.affects}. That is a claim, not a result.`,
      Workarounds: line.workarounds.join("\n"),
    }),
    outcomes.length && element("h3", {}, "Tests"),
    ...outcomes.map((outcome) => drawOutcome(outcome, outcome === decisive, buildOption)),
  ];
  detail.replaceChildren(...parts.filter(Boolean));
  detail.scrollTop = 0;
  for (const log of detail.querySelectorAll("details[open] .log")) scrollToCause(log);
}

// On a narrow screen the panel covers the page, so the keyboard has to stay in the panel.
function coverPage() {
  document.querySelector("main").inert = !detail.hidden && isNarrow.matches;
}

function paragraphs(heading, text) {
  const drawn = text.split(/\n\s*\n/).map((paragraph) => {
    const pieces = paragraph.split("`").map((piece, index) => (index % 2 ? element("code", {}, piece) : piece));
    return element("p", { className: "explanation" }, ...pieces);
  });
  return text ? [element("h3", {}, heading), ...drawn] : [];
}

function badge({ state, tally, stale, doubtful }) {
  const text = `${state.sign} ${state.name}${doubtful ? "?" : ""} ${tally}`.trim() + (stale ? "*" : "");
  return element("span", { className: `badge ${state.className}` }, text);
}

function facts(named) {
  const known = Object.entries(named).filter(([, value]) => value);
  return element("dl", {}, ...known.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
}

function block(heading, text) {
  return text ? [element("h4", {}, heading), element("pre", { tabIndex: 0 }, text)] : [];
}

function drawOutcome(outcome, open, buildOption) {
  const { test, state, why, frames, time, run, evidence } = outcome;
  const command = [test.command, buildOption, outcome.options].filter(Boolean).join(" ");
  const made = element(
    "details", { open },
    element("summary", {}, badge(outcome), " ", element("span", { className: "muted" }, test.role), " ", element("code", {}, test.name)),
    ...block(fails(state) ? "What was seen" : "Reason", [why, frames].filter(Boolean).join("\n\n")),
    element("h4", {}, "Run it, with pytest-vllm-repro installed ", copyButton("Copy", () => command)),
    element("pre", { className: "rerun", tabIndex: 0 }, command),
    facts({
      Advice: test.advice,
      "Masked by": outcome.maskedBy,
      Caution: [
        outcome.stale && `This is the ${data.marks.stale}.`,
        outcome.doubtful && `At the earlier hit rate, an unfixed build would be missed ${outcome.doubtful}% of the time. Run more trials.`,
      ].filter(Boolean).join("\n"),
      Devices: outcome.devices,
      Started: time && `${new Date(time * 1000).toISOString().slice(0, 19).replace("T", " ")} UTC, took ${outcome.seconds} s`,
      Evidence: evidence && `${run}/${evidence}`,
      Notes: outcome.notes,
      "Kernels checked but not run": outcome.unrun,
    }),
    ...block("How the engine was started", outcome.command),
    ...drawLog(outcome),
  );
  made.addEventListener("toggle", () => made.querySelectorAll(".log").forEach(scrollToCause));
  return made;
}

function drawLog({ log, why, evidence, state }) {
  if (!log) {
    const missing = evidence && state.name !== "skipped";
    return missing ? [element("h4", {}, "Log"), element("p", { className: "muted" }, "Not in this page. Look in the evidence folder.")] : [];
  }
  const [text, link] = log;
  const cause = why.split("\n")[0].slice(0, 80);
  const at = cause ? text.indexOf(cause) : -1;
  const pieces = at < 0 ? [text] : [text.slice(0, at), element("mark", {}, cause), text.slice(at + cause.length)];
  return [
    element("h4", {}, "Log ", link && element("a", { href: link }, "whole file")),
    element("pre", { className: "log", tabIndex: 0 }, ...pieces),
  ];
}

function scrollToCause(log) {
  const mark = log.querySelector("mark");
  log.scrollTop = mark ? mark.offsetTop - log.clientHeight * 0.75 : log.scrollHeight;
}

function copyButton(label, text) {
  const button = element("button", { type: "button" }, label);
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text());
      button.textContent = "Copied";
    } catch {
      button.textContent = "Copy it by hand";
    }
  };
  return button;
}

let opener;

function openDetail({ line, column }, newEntry = true) {
  opener = document.activeElement.closest("#choices button");
  Object.assign(view, { case: line.row.id, on: line.board.label, build: column.label });
  writeAddress(newEntry);
  drawDetail();
  focusSelected();
}

// Beside the panel, the grid keeps the focus, so that the arrows go from cell to cell.
function focusSelected() {
  const cell = !opener && !isNarrow.matches && cellOf(selected());
  if (cell) focusCell(cell);
  else byId("detail-heading").focus();
}

function closeDetail() {
  const cell = cellOf(selected());
  Object.assign(view, { case: "", on: "", build: "" });
  writeAddress(true);
  drawDetail();
  if (opener?.isConnected) opener.focus();
  else if (cell) focusCell(cell);
}
