// The page of a dump or a comparison. It shows one step of one rank at a time, which is a `part`.

const VIEWS = { calls: "Calls", tokens: "Tokens", ranking: "Ranking", alignment: "Alignment" };
const CULPRITS = INDEX.links.slice(0, INDEX.culprits);
const address = new Address(render, () => byId("explorer").scrollIntoView({ block: "nearest" }));
const pick = (call, how) => address.go({ call: call.name, map: "" }, how);
const plot = new Plot(pick, (zoom) => address.go({ zoom }));
const [tree, panel, tokens] = [new Tree(pick), new CallPanel(), new TokenView()];
let part = null;

const placeOf = (number) => ({ step: INDEX.parts[number][0], rank: INDEX.parts[number][1] });

// A link that stays when the part changes is given as `lasting`. It drops the zoom, which is of one part.
function callLink(number, name, lasting) {
  const changes = { view: "", ...placeOf(number), call: name, map: "", ...(lasting && { zoom: "" }) };
  return address.link(lasting ?? element("a", "link", name), changes, "call");
}

async function loadPart(number) {
  const loaded = await unpack(`part-${number}`);
  const blamed = new Set(CULPRITS.filter(([own]) => own === number).map(([, name]) => name));
  const toCall = (row, at) => {
    const call = { at };
    INDEX.fields.call.forEach((field, column) => (call[field] = row[column]));
    for (const field of INDEX.shared_texts) call[field] = loaded.texts[call[field]];
    call.outcome = call.state;
    if (blamed.has(call.name)) call.state = STATES.indexOf("culprit");
    return call;
  };
  const calls = loaded.calls.map(toCall);
  loaded.stretches.forEach(([start, name], at) => calls.slice(start, loaded.stretches[at + 1]?.[0]).forEach((call) => (call.stretch = name)));
  return { ...loaded, number, calls };
}

// With no step it opens at the first culprit, and with no call at the first of most concern among those it lists.
async function render(place, isLatest) {
  const fits = (wanted, own) => wanted === undefined || String(wanted) === String(own);
  const [usual, culprit] = CULPRITS[0] ?? [0];
  const asked = [usual, ...INDEX.parts.keys()].find((n) => fits(place.step, INDEX.parts[n][0]) && fits(place.rank, INDEX.parts[n][1]));
  const number = asked ?? usual;
  const view = INDEX.views.includes(place.view) ? place.view : "calls";
  const loaded = part?.number === number ? part : await loadPart(number);
  const data = view === "calls" ? null : await viewData(view, number);
  if (!isLatest()) return;

  for (const name of Object.keys(VIEWS)) byId(`${name}-view`).hidden = name !== view;
  for (const tab of byId("views").children) tab.ariaCurrent = tab.dataset.view === view ? "page" : null;
  Object.assign(byId("part"), { value: number, hidden: view === "ranking" || view === "alignment" });
  if (loaded !== part) {
    part = loaded;
    plot.show(part);
    tree.show(part.calls);
  }
  tree.filter(place.search ?? "", Boolean(place.marked));
  const name = place.call || (number === usual && !tree.filtered ? culprit : null);
  const found = part.calls.find((each) => each.name === name);
  const listed = tree.matches.length ? tree.matches : part.calls;
  const call = found ?? listed.reduce((best, each) => (each.state > best.state ? each : best));
  const zoom = plot.pick(call, place.zoom);
  tree.pick(call);
  if (view === "calls") panel.show(part, call, place.map);
  if (view === "tokens") tokens.show(part, data, place);
  if (view === "ranking") showRanking(data);
  if (view === "alignment") showAlignment(data);

  if (asked === undefined) notify("This page does not have the step and rank that the address names.");
  else if (place.call && !found) notify(`This step has no call ${place.call}.`);
  else notify(INDEX.unjudged.includes(number) && !byId("part").hidden ? "This step was not judged: it inherits the errors of an earlier one." : "");
  const filled = { ...placeOf(number), call: call.name, zoom };
  for (const tab of byId("views").children) tab.href = Address.href({ ...place, ...filled, view: tab.dataset.view }); // for a copy, or a new tab
  return filled;
}

const unpacked = new Map(); // the latest data of each view

function viewData(view, number) {
  const id = view === "tokens" ? `tokens-${number}` : view;
  if (view === "tokens" && !INDEX.with_tokens.includes(number)) return null;
  if (unpacked.get(view)?.id !== id) unpacked.set(view, { id, data: unpack(id) });
  return unpacked.get(view).data;
}

function partTitle([step, rank], number) {
  const hasCulprit = CULPRITS.some(([own]) => own === number);
  const note = hasCulprit ? `: ${STATE_TEXT.culprit}` : INDEX.unjudged.includes(number) ? ": not judged" : "";
  return `step ${step}, ${INDEX.merged ? "all ranks" : `rank ${rank}`}${note}`;
}

async function start() {
  if (!INDEX.parts.length) return;
  byId("plot-title").textContent = INDEX.compared ? "Error along the run" : "Norms along the run";
  byId("only-marked-text").textContent = INDEX.compared ? "not passed" : "NaN or Inf";
  byId("part").append(...INDEX.parts.map((each, number) => new Option(partTitle(each, number), number)));
  byId("part").onchange = (event) => address.go({ ...placeOf(event.target.value), zoom: "" });
  byId("search").oninput = (event) => address.go({ search: event.target.value }, "typing");
  byId("only-marked").onchange = (event) => address.go({ marked: event.target.checked ? 1 : "" });
  for (const view of INDEX.views) {
    const tab = address.link(element("a", "", VIEWS[view]), { view: view === "calls" ? "" : view });
    tab.dataset.view = view;
    byId("views").append(tab);
  }
  for (const anchor of document.querySelectorAll("[data-link]")) callLink(...INDEX.links[anchor.dataset.link], anchor);
  byId("explorer").hidden = false;
  await address.open();
}

start().then(() => (document.body.dataset.ready = "true"));
