// Finds cases by words, by a report's number, or by lines pasted from a log.

const LONGEST_QUERY = 20000;
const SHORTEST_LOG_LINE = 20;
const LOG_PREFIX = /\([\w:.-]+ pid=[^)]*\)|\b[A-Z]{4,8} \d\d-\d\d [\d:.]+ \[[^\]]*\]|\[rank\d+\]:|\d{4}-\d\d-\d\dT[\d:.]+Z|^[\w.-]+ +\| /gm;

// Two logs of one bug differ in their prefixes, their paths and their numbers.
function comparable(text) {
  return text.replace(LOG_PREFIX, "").replace(/(?<![\w./-])[\w./-]*-packages\/|…\//g, "").replace(/\d+/g, "0").replace(/\s+/g, " ").trim().toLowerCase();
}

function textsOf(row) {
  if (!row.searched) {
    const faults = LINES.filter((line) => line.row === row)
      .flatMap((line) => Object.keys(line.cells).flatMap((index) => outcomesAt(line, COLUMNS[index])))
      .filter(({ why }) => why);
    const causes = [...new Set(faults.filter(({ state }) => fails(state)).map(({ why }) => why.split("\n")[0]))];
    const about = [row.id, row.title, row.url, row.report, row.explanation, ...row.tests.map(({ name }) => name)];
    const symptoms = row.symptoms.flatMap(({ exception, frame }) => [exception, frame]);
    row.searched = {
      words: [...about, ...symptoms, ...new Set(faults.flatMap(({ why, frames }) => [why, frames]))].join("\n").toLowerCase(),
      causes: causes.map(comparable).filter((cause) => cause.length >= SHORTEST_LOG_LINE),
      logs: comparable([...causes, ...new Set(faults.map(({ log }) => log?.[0] ?? ""))].join("\n")),
    };
  }
  return row.searched;
}

// As in triage: the pattern is searched in the message, and another class of exception is another bug.
function fitsSymptom({ match, exception, frame }, text) {
  const classes = text.match(/\b\w+(?:Error|Exception)(?=:)/g);
  if (exception && classes && !classes.includes(exception.split(".").pop())) return false;
  if (!match) return Boolean(frame) && text.split(/\W+/).includes(frame);
  const [, flags = "", pattern] = match.match(/^(?:\(\?([ims]+)\))?\^?(.*)$/s);
  try {
    return new RegExp(pattern.replaceAll("(?P<", "(?<"), flags).test(text);
  } catch {
    return false; // Python's patterns have forms that JavaScript lacks.
  }
}

function findRows(query) {
  const text = query.trim().slice(-LONGEST_QUERY);
  if (!text) return data.rows;
  const words = text.toLowerCase().split(/\s+/);
  const number = text.match(/^\D*(\d{3,})\/?$/)?.[1];
  const pasted = comparable(text);
  const isNamed = (row) =>
    words.every((word) => textsOf(row).words.includes(word)) ||
    (number && row.report.endsWith(`#${number}`)) ||
    row.symptoms.some((symptom) => fitsSymptom(symptom, text)) ||
    textsOf(row).causes.some((cause) => pasted.includes(cause));
  const sure = data.rows.filter(isNamed);
  // Every log holds many short words and numbers.
  const readsLogs = /[a-z]{3}/.test(pasted) && (pasted.length >= SHORTEST_LOG_LINE || !sure.length);
  return data.rows.filter((row) => sure.includes(row) || (readsLogs && textsOf(row).logs.includes(pasted)));
}

// What the filters leave. `untested` are the lines that a filter by state hides although nothing is known of them.
function visible() {
  const rows = new Set(findRows(view.q).filter(reachesMe));
  const everywhere = view.by === "card" || (view.q.trim() && !view.hardware);
  const boards = everywhere ? data.boards : chosenBoards();
  let found = LINES.filter((line) => rows.has(line.row) && boards.includes(line.board) && (line.applies || view.by === "card"));
  if (everywhere && view.by !== "card") {
    const ran = new Set(found.filter(hasRun).map((line) => line.row));
    found = found.filter((line) => hasRun(line) || !ran.has(line.row));
  }
  const ends = [named(COLUMNS, view.from)?.index ?? 0, named(COLUMNS, view.to)?.index ?? Infinity];
  const used = [...new Set(found.map((line) => line.board))];
  const columns = COLUMNS.filter(
    ({ index, kind }) =>
      index >= Math.min(...ends) && index <= Math.max(...ends) && (!view.kind || kind === view.kind) && used.some((board) => board.builds[index]),
  );
  const states = view.only.split(",").filter((name) => Object.hasOwn(SIGNS, name));
  const has = (line, wanted) => columns.some((column) => wanted(cellAt(line, column).state));
  const isShown = (line) => has(line, ({ name }) => !states.length || states.includes(name));
  return {
    lines: found.filter(isShown),
    columns,
    untested: found.filter((line) => line.applies && !isShown(line) && !has(line, isFair)),
    onOtherHardware: view.q.trim() ? rows.size - new Set(found.map((line) => line.row)).size : 0,
  };
}
