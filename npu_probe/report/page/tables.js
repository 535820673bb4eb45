// The views that are tables: modules by the error that they add, and what alignment inferred.

const TABLE_PAGE = 200;

// `cellsOf(row)` gives a row's texts or nodes.
function pagedTable(className, columns, rows, cellsOf) {
  const body = element("tbody");
  const more = element("button");
  const extend = () => {
    const start = body.rows.length;
    body.append(...rows.slice(start, start + TABLE_PAGE).map((row) => element("tr", "", ...cellsOf(row).map((cell) => element("td", "", cell)))));
    more.textContent = `${(rows.length - body.rows.length).toLocaleString("en")} more…`;
    more.hidden = body.rows.length === rows.length;
    if (start) Object.assign(body.rows[start], { tabIndex: -1 }).focus();
  };
  more.onclick = extend;
  extend();
  const head = columns.length > 0 && element("thead", "", element("tr", "", ...columns.map((text) => element("th", "", text))));
  return [element("table", `listing ${className}`, head, body), more];
}

// A row has the module, phase, error, SQNR and cause, and then the part and the name of its call.
function showRanking(rows) {
  if (byId("ranking-view").children.length) return;
  const about = INDEX.followed
    ? "One run followed the other, so each module had the same inputs in both, and its error is its own."
    : "What each module's result has beyond the error of its inputs. In two free runs that includes what it amplifies. With --follow it is the module's own.";
  const best = rows.at(-1)[3] + 6; // the bars are in dB, and that of the last row is still to be seen
  const cellsOf = ([module, phase, error, sqnr, cause, call]) => {
    const name = module || "the model";
    const bar = Object.assign(element("i", `meter ${cause ? "culprit" : "finite"}`), { style: `width: ${(100 * (best - sqnr)) / (best - rows[0][3])}%` });
    const link = call.length ? callLink(...call, element("a", "link", name)) : element("code", "", name);
    return [link, phase, formatError(error), sqnr.toFixed(1), bar, cause && badge("culprit", `culprit: ${cause}`)];
  };
  const columns = ["Module", "Phase", "Own error", "SQNR, dB", "Error on a log scale", ""];
  byId("ranking-view").append(element("h2", "", "Modules by the error that they add"), element("p", "muted", `${about} Errors are relative to the smaller of the two norms.`), ...pagedTable("ranking", columns, rows, cellsOf));
}

function showAlignment(tables) {
  if (byId("alignment-view").children.length) return;
  for (const { title, about, columns, rows } of tables.map((table) => named("table", table))) {
    const table = pagedTable(columns.length ? "" : "prose", columns, rows, (row) => row);
    byId("alignment-view").append(element("section", "", element("h2", "", title), element("p", "muted", about), ...table));
  }
}
