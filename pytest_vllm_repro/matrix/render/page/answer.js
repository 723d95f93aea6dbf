// "Which release do I run?" matrix/moves.py chooses the best build, and sorts a move in the same way.

function effectOf(line, start, target) {
  const [old, now] = [start && cellAt(line, start), cellAt(line, target)];
  if (!isFair(now.state)) return "untested";
  if (!old || !isFair(old.state)) return fails(now.state) ? "has" : line.row.claimed.includes(start?.index) ? "may_fix" : "";
  if (fails(now.state)) return fails(old.state) ? "keeps" : "brings";
  if (!fails(old.state)) return "";
  const sameTest = STATES[line.outcomes[old.lead][target.index]?.[0]];
  return sameTest && isFair(sameTest) && !fails(sameTest) ? "fixes" : "untested";
}

const triedOn = (lines, column) => lines.filter((line) => isFair(cellAt(line, column).state));

function headline(board, lines, start, target, best) {
  if (start && !triedOn(LINES.filter((line) => line.board === board), start).length) {
    const claiming = lines.filter(({ row }) => row.claimed.includes(start.index)).length;
    return `${start.label} never ran here. ${claiming ? `It is claimed by ${counted(claiming, "case")}` : data.words.unknownBugs}`;
  }
  if (!target) return start ? `Nothing is measured here on ${start.label} or later` : data.words.noTrial;
  const isThin = 2 * triedOn(lines, target).length < lines.length;
  if (isThin && !view.target) return data.words.tooFew;
  const isBest = target === best && !isThin;
  if (!start) return isBest ? `Best measured build: ${target.label}` : target.label;
  if (isBest && start === target) return `No measured build is better than ${start.label}`;
  return isBest ? `Best measured move from ${start.label}: ${target.label}` : `From ${start.label} to ${target.label}`;
}

function drawAnswers() {
  byId("choices").replaceChildren(...chosenBoards().map(drawAnswer));
}

function drawAnswer(board) {
  const start = named(COLUMNS, view.run);
  const best = COLUMNS[board.best[start?.index ?? ""]];
  const target = named(COLUMNS, view.target) ?? best;
  const card = element("article", { className: "card" }, element("h3", { className: "muted" }, board.label));
  const lines = LINES.filter((line) => line.board === board && line.applies && reachesMe(line.row)).sort((one, other) => one.row.rank - other.row.rank);
  card.append(element("p", { className: "answer" }, headline(board, lines, start, target, best)));
  if (!target) return card;
  const tried = triedOn(lines, target);
  const failing = tried.filter((line) => fails(cellAt(line, target).state));
  const summary = `${tried.length} of ${counted(lines.length, "case")} had a fair trial on ${target.label}, and ${failing.length || "none"} failed.`;
  const cautions = [2 * tried.length < lines.length && data.words.thin, board.simulated && data.words.confirm];
  const groups = Object.keys(data.effects).map((effect) => [effect, lines.filter((line) => effectOf(line, start, target) === effect)]);
  card.append(
    element("p", { className: "basis" }, summary, " ", element("strong", {}, cautions.filter(Boolean).join(" "))),
    element("p", { className: "muted" }, !start && target === best && !cautions[0] && board.safe),
    element("div", { className: "effects" }, ...groups.map(([effect, own]) => own.length && drawEffect(effect, own, start, target))),
  );
  return card;
}

function drawEffect(effect, lines, start, target) {
  const isClaimed = (line) => effect === "untested" && line.row.claimed.includes(target.index);
  const claimed = lines.filter(isClaimed);
  const entries = [...claimed, ...lines.filter((line) => !isClaimed(line))].map((line) => {
    const cells = (start && start !== target ? [start, target] : [target]).map((column) => badge(cellAt(line, column)));
    const shows = ["fixes", "untested"].includes(effect) && start && fails(cellAt(line, start).state) ? start : target;
    const open = () => openDetail({ line, column: shows });
    const name = element("button", { type: "button", className: "link", value: line.row.id, onclick: open }, line.row.title || line.row.id);
    const other = elsewhere(line, target);
    const remarks = [line.row.impact, other && onOther(other, target), isClaimed(line) && data.words.claimed].filter(Boolean).join("; ");
    return element("li", {}, name, element("span", { className: "muted" }, cells[0], cells[1] && " → ", cells[1], ` ${remarks}`));
  });
  const heading = element("summary", {}, element("b", {}, `${data.effects[effect]} (${lines.length})`), claimed.length && `, ${claimed.length} claimed to be affected`);
  return element("details", { className: effect, open: !isNarrow.matches && chosenBoards().length === 1 }, heading, element("ul", { tabIndex: 0 }, ...entries));
}
