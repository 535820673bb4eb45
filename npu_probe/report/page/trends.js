// Shows one quantity of a monitored run at a time.

const INKS = ["#2f74e8", "#e07b00", "#1d9a60", "#d63f8c", "#00a3b8", "#8b5cf6"];
const [map, lines, whole] = [new HeatMap("map", pick), new Lines("lines", pick), new Lines("whole", pick)];
let sheets, wholeSheets; // the target's, and the reference's
let picked = []; // rows; the last one is described
let position = 0;
let latestRequest = 0;

const options = (id, names) => byId(id).replaceChildren(...names.map((name) => new Option(name.replaceAll(/_(?=before|clip)/g, " "), name)));

function pick(found, adds) {
  position = found.position;
  if (found.row !== undefined) picked = [...(adds ? picked.filter((row) => row !== found.row) : []), found.row].slice(-INKS.length);
  showPicked();
}

// Stays with the same names, unless a row is given.
async function openQuantity(quantity, row, at = position) {
  const request = ++latestRequest;
  const loaded = await Sheet.load(quantity);
  if (request !== latestRequest) return;
  const same = picked.map((each) => loaded[0].names.indexOf(sheets[0].names[each])).filter((each) => each >= 0);
  const figure = byId("figure").value;
  [sheets, position, picked] = [loaded, at, row === undefined && same.length ? same : [row ?? 0]];
  byId("quantity").value = quantity;
  // The norm says nothing about a share of agreeing signs.
  options("figure", quantity === "sign_agreement" ? ["mean"] : sheets[0].figures);
  if (row === undefined && !figure.startsWith("norm") && sheets[0].figures.includes(figure) && quantity !== "sign_agreement") byId("figure").value = figure;
  if (row !== undefined && !matching().includes(row)) byId("filter").value = "";
  showMap();
}

function matching() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  return sheets[0].names.flatMap((name, row) => (words.every((word) => name.toLowerCase().includes(word)) ? [row] : []));
}

function showMap() {
  const rows = matching();
  map.marks = INDEX.marks.filter((mark) => mark?.[0] === byId("quantity").value).map((mark) => mark.slice(1));
  map.show(sheets[0], byId("figure").value, rows, byId("colouring").value);
  const folded = rows.length > map.bands ? "; a band shows the most unusual of its rows" : "";
  byId("count").textContent = `${rows.length.toLocaleString("en")} of ${sheets[0].names.length.toLocaleString("en")} rows${folded}`;
  showPicked();
}

// The reference's lines are paler, and lie behind.
function withReference(sides, own) {
  const theirs = sides[1] ? own.map((line) => ({ ...line, sheet: sides[1], name: `${line.name}, reference`, ink: own.length > 1 ? `${line.ink}66` : colour("over") })) : [];
  return [...own.map((line) => ({ ...line, sheet: sides[0] })), ...theirs];
}

function showPicked() {
  const [figure, log] = [byId("figure").value, byId("log").checked];
  byId("lines-title").textContent = `${byId("quantity").value}, ${byId("figure").selectedOptions[0].text}`;
  map.picked = picked;
  lines.show(withReference(sheets, picked.map((row, at) => ({ figure, row, name: sheets[0].names[row], ink: INKS[at] }))), log);
  const norms = wholeSheets[0].figures;
  const names = { norm: norms.length > 1 ? "after clipping" : "norm", norm_before_clipping: "before clipping" };
  whole.show(withReference(wholeSheets, norms.map((each, at) => ({ figure: each, row: 0, name: names[each], ink: INKS[2 * at] }))), log);
  for (const chart of [map, lines, whole]) chart.draw(position);
  describe(picked.at(-1));
}

function describe(row) {
  const bucket = bucketOf(position);
  const line = (tag, name, texts) => element("tr", "", ...[name, ...texts].map((text) => element(tag, "", text)));
  const table = element(
    "table",
    "",
    INDEX.compared && line("th", "", ["target", "reference"]),
    ...sheets[0].figures.map((figure) => line("td", figure, sheets.map((sheet) => sheet.valueText(figure, row, bucket)))),
    line("td", "", sheets.map((sheet) => sheet.eventsText(row, bucket))),
  );
  const title = element("h2", "", `${sheets[0].names[row]}:${byId("quantity").value}, ${spanText(position)}`);
  const body = element("div", "pictures", element("div", "", table));
  byId("picked").replaceChildren(title, body);
  drawHistogram(body, sheets.map((sheet) => sheet.histogram(row, position)));
}

function drawHistogram(parent, [target, reference]) {
  if (!target) return;
  const { end } = INDEX.histogram;
  const canvas = element("canvas");
  const caption = `Elements in ${spanText(position, INDEX.buckets.histogram_width)}${reference ? "; the reference as a line" : ""}`;
  const ends = element("div", "ends", ...[`≤ −${end}`, "0", `≥ ${end}`].map((text) => element("span", "", text)));
  parent.append(element("figure", "", element("figcaption", "", caption), canvas, ends));
  const [pen, width, height] = [sharpContext(canvas), canvas.clientWidth / target.length, canvas.clientHeight];
  const peak = Math.max(...target, ...(reference ?? []));
  const bar = (share) => share && Math.max(1, (share / peak) * (height - 4));
  pen.fillStyle = INKS[0];
  target.forEach((share, bin) => pen.fillRect(bin * width, height, width - 1, -bar(share)));
  pen.fillStyle = colour("over");
  reference?.forEach((share, bin) => pen.fillRect(bin * width, height - bar(share), width, 2));
}

function move(event) {
  const [across, down] = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key] ?? [];
  if (across === undefined) return;
  event.preventDefault();
  const row = down ? map.rows[map.rows.indexOf(picked.at(-1)) + down] : undefined;
  pick({ row, position: Math.max(0, Math.min(STEPS.length - 1, position + across * WIDTH)) }, event.shiftKey);
}

async function start() {
  const quantities = INDEX.quantities.map(([name]) => name).slice(0, -1); // the last is the whole model
  if (quantities.length) {
    [STEPS, wholeSheets] = [await unpackWords("steps"), await Sheet.load(INDEX.quantities.at(-1)[0])];
    options("quantity", quantities);
    byId("explorer").hidden = false;
    byId("whole-part").hidden = !quantities.includes("grad");
    await openQuantity(...(INDEX.marks.find(Boolean) ?? [quantities.includes("grad") ? "grad" : quantities[0]]));
    byId("quantity").onchange = (event) => openQuantity(event.target.value);
    byId("figure").onchange = byId("colouring").onchange = byId("filter").oninput = showMap;
    window.onresize = matchMedia("(prefers-color-scheme: dark)").onchange = showMap;
    byId("log").onchange = showPicked;
    byId("map").onkeydown = move;
  }
  document.querySelectorAll("[data-culprit]").forEach((button) => {
    const mark = INDEX.marks[button.dataset.culprit];
    button.onclick = () => mark && openQuantity(...mark);
  });
  document.body.dataset.ready = "true";
}

start().catch((error) => {
  byId("explorer").replaceWith(element("p", "card", `The trends cannot be shown (${error}). The file may be cut short, or the browser older than 2023.`));
});
