// Shows one quantity of a monitored run at a time.

const INKS = ["#2f74e8", "#e07b00", "#1d9a60", "#d63f8c", "#00a3b8", "#8b5cf6"];
const [map, lines, whole] = [new HeatMap("map", pick), new Lines("lines", pick), new Lines("whole", pick)];
let sheets, wholeSheets; // the target's, and the reference's
let picked = []; // rows; the last one is described
let position = 0;
let mapped = ""; // what the heat map was last built from
const QUANTITIES = INDEX.quantities.map(([name]) => name).slice(0, -1); // the last is the whole model
const address = new Address(render, reveal);

const options = (id, names) => byId(id).replaceChildren(...names.map((name) => new Option(name.replaceAll(/_(?=before|clip)/g, " "), name)));

// The rows of a place are their names, a line each.
function pick(found, adds, how) {
  const rows = found.row === undefined ? picked : [...(adds ? picked.filter((row) => row !== found.row) : []), found.row].slice(-INKS.length);
  address.go({ step: STEPS[found.position], rows: rows.map((row) => sheets[0].names[row]).join("\n") }, how);
}

function placeOf([quantity, row, at]) {
  return { quantity, step: STEPS[at], rows: INDEX.quantities.find(([name]) => name === quantity)[1][row ?? 0] };
}

// With nothing in the address it opens at the first alert.
async function render(asked, isLatest) {
  const usual = placeOf(INDEX.marks.find(Boolean) ?? [QUANTITIES.includes("grad") ? "grad" : QUANTITIES[0], 0, 0]);
  const place = { ...usual, ...asked };
  const quantity = QUANTITIES.includes(place.quantity) ? place.quantity : usual.quantity;
  const loaded = await Sheet.load(quantity);
  if (!isLatest()) return;
  sheets = loaded;
  // The norm says nothing about a share of agreeing signs.
  const figures = quantity === "sign_agreement" ? ["mean"] : sheets[0].figures;
  options("figure", figures);
  byId("quantity").value = quantity;
  byId("figure").value = figures.includes(place.figure) ? place.figure : figures[0];
  byId("colouring").value = place.colour === "size" ? "size" : "change";
  byId("log").checked = !place.linear;
  setText("filter", place.search ?? "");
  const rows = place.rows.split("\n").map((name) => sheets[0].names.indexOf(name)).filter((row) => row >= 0);
  picked = rows.length ? rows.slice(-INKS.length) : [matching()[0] ?? 0];
  position = STEPS.indexOf(Number(place.step));
  notify(position < 0 || quantity !== place.quantity ? "This page does not have the step or the quantity that the address names." : "");
  position = Math.max(0, position);
  const built = String(["quantity", "figure", "colouring", "filter"].map((id) => byId(id).value));
  if (built === mapped) showPicked();
  else showMap();
  mapped = built;
  return { quantity, step: STEPS[position], rows: picked.map((row) => sheets[0].names[row]).join("\n") };
}

// The map and the lines, and with them the figures at their side.
function reveal() {
  for (const id of ["lines-card", "map-card"]) byId(id).scrollIntoView({ block: "nearest" });
}

function matching() {
  const words = wordsOf(byId("filter").value);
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
  const name = `${sheets[0].names[row]}:${byId("quantity").value}, ${spanText(position)}`;
  const title = element("h2", "", ...name.split(/(?<=[.:])/).flatMap((piece) => [piece, element("wbr")]));
  const body = element("div", "", element("div", "scroll", table));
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
  const [across, down] = ARROWS[event.key] ?? [];
  if (across === undefined) return;
  event.preventDefault();
  const row = down ? map.rows[Math.max(0, map.rows.indexOf(picked.at(-1)) + down)] : undefined;
  pick({ row, position: Math.max(0, Math.min(STEPS.length - 1, position + across * WIDTH)) }, event.shiftKey, "nudge");
}

// From the filter to the first row that it leaves.
function enterMap(event) {
  if (!["Enter", "ArrowDown"].includes(event.key) || event.isComposing || !map.rows.length) return;
  event.preventDefault();
  map.canvas.focus({ preventScroll: true });
  pick({ row: map.rows[0], position });
}

async function start() {
  if (!QUANTITIES.length) return;
  byId("explorer").hidden = false;
  [STEPS, wholeSheets] = [await unpackWords("steps"), await Sheet.load(INDEX.quantities.at(-1)[0])];
  options("quantity", QUANTITIES);
  byId("whole-part").hidden = !QUANTITIES.includes("grad");
  // Each quantity has a norm of its own to open with, such as that before clipping.
  byId("quantity").onchange = ({ target }) => address.go({ quantity: target.value, ...(byId("figure").value.startsWith("norm") && { figure: "" }) });
  byId("figure").onchange = ({ target }) => address.go({ figure: target.value });
  byId("colouring").onchange = ({ target }) => address.go({ colour: target.value });
  byId("log").onchange = ({ target }) => address.go({ linear: target.checked ? "" : 1 });
  byId("filter").oninput = ({ target }) => address.go({ search: target.value }, "typing");
  byId("filter").onkeydown = enterMap;
  byId("map").onkeydown = move;
  byId("map-card").redraw = showMap;
  for (const anchor of document.querySelectorAll("[data-link]")) {
    const mark = INDEX.marks[anchor.dataset.link];
    if (mark) address.link(anchor, { ...placeOf(mark), figure: "", search: "" }, "map");
  }
  await address.open();
}

start().catch(notifyDamage).then(() => (document.body.dataset.ready = "true"));
