// Shows one step of one rank at a time.

const [plot, tree, panel] = [new Plot(pick), new Tree(pick), new CallPanel(pick)];
let part = null;
let latestRequest = 0;

function pick(call) {
  plot.pick(call);
  tree.pick(call);
  panel.show(part, call);
}

async function loadPart(number) {
  const { calls, texts, values, consumers } = await unpack(`part-${number}`);
  const toCall = (row, at) => {
    const call = { at };
    INDEX.fields.call.forEach((field, column) => (call[field] = row[column]));
    for (const field of INDEX.shared_texts) call[field] = texts[call[field]];
    return call;
  };
  return { number, calls: calls.map(toCall), values, consumers };
}

// Opens at the call of that name, or else at the first of most concern.
async function openPart(number, name) {
  const request = ++latestRequest;
  const loaded = part?.number === number ? part : await loadPart(number);
  if (request !== latestRequest) return;
  part = loaded;
  byId("part").value = number;
  plot.show(part.calls);
  tree.show(part.calls);
  const worst = part.calls.reduce((best, call) => (call.state > best.state ? call : best), part.calls[0]);
  pick(part.calls.find((call) => call.name === name) ?? worst);
}

async function start() {
  byId("plot-title").textContent = INDEX.compared ? "Error along the run" : "Norms along the run";
  byId("only-marked-text").textContent = INDEX.compared ? "above the band" : "NaN or Inf";
  byId("part").append(...INDEX.parts.map((title, number) => new Option(title, number)));
  byId("part").onchange = (event) => openPart(Number(event.target.value), tree.picked?.name);
  document.querySelectorAll("[data-culprit]").forEach((button) => {
    button.onclick = () => openPart(...INDEX.culprits[button.dataset.culprit]);
  });
  byId("explorer").hidden = !INDEX.parts.length;
  if (INDEX.parts.length) await openPart(...(INDEX.culprits[0] ?? [0]));
  document.body.dataset.ready = "true";
}

start().catch((error) => {
  byId("explorer").replaceWith(element("p", "card", `The calls cannot be shown (${error}). The file may be cut short, or the browser older than 2023.`));
});
