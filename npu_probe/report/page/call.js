// One call: its source line, arguments and values, and where they come from and go.

class CallPanel {
  static PAGE = 6; // values or links that are shown at a time: an optimizer's call can have thousands

  // `map` says which dimensions the user has chosen for one value's map, as "number of the value:down,across".
  show(part, call, map = "") {
    if (call === this.call && map === this.map) return;
    Object.assign(this, { part, call, map });
    const [state, finding] = [STATES[call.state], named("finding", call.finding)];
    const lists = [element("dl", "facts"), element("dl", "facts")];
    let facts = lists[0];
    const fact = (name, content) => content && facts.append(element("dt", "", name), element("dd", "", content));
    const code = (text) => text && element("code", "", text);
    const placed = named("port", finding?.port); // it stands right under the cause
    fact("Cause", finding?.detail);
    if (INDEX.compared && call.height !== null) {
      const allowed = call.allowed ? `; rounding and the inputs explain up to ${formatError(call.allowed)}` : "";
      fact("Error", `${formatError(call.height)} (relative L2)${allowed}`);
    }
    if (placed) facts = lists[1];
    fact(state === "within" ? "Rule" : "Why", call.why);
    fact("Note", CallPanel.NOTES[state]);
    fact("Source", code(call.source));
    fact("Arguments", code(call.arguments));
    if (call.their_arguments !== null) fact("Reference's", code(call.their_arguments || "no arguments"));
    fact("Flags", call.flags);
    if (INDEX.compared && call.their_name !== call.name) fact("Paired with", code(call.their_name) ?? "nothing");
    fact("Inside", call.parent !== null && this.link(call.parent));
    fact("Forward call", call.forward !== null && this.link(call.forward));
    const concern = (port) => (isMarked(call) ? named("value", part.values[port.value]).state : 0);
    const values = (title, rows) => {
      const ports = rows.map((port) => named("port", port)).filter((port) => finding?.call !== call.at || String(Object.values(port)) !== String(finding.port)).sort((a, b) => concern(b) - concern(a));
      return ports.length ? [element("h3", "", title), ...this.paged(ports, (port) => this.value(port, call))] : [];
    };
    const [inputs, outputs] = [values("Inputs", call.inputs), values("Outputs", call.outputs)];
    byId("call").replaceChildren(
      element("div", "bar", badge(state), element("h2", "", call.name)),
      ...(call.code ? [element("pre", "", call.code)] : []),
      lists[0],
      ...(placed ? [this.value(placed, part.calls[finding.call]), lists[1]] : []),
      ...(["input", "weight"].includes(finding?.cause) ? [...inputs, ...outputs] : [...outputs, ...inputs]),
    );
    byId("call").scrollTop = 0;
  }

  static NOTES = {
    over: "It may follow from a culprit, or be a partial result that the other run reaches in another order.",
    covered: "It has no outcome of its own. Its module was judged, or the calls that read its results.",
    idle: "It only views or allocates memory, or has no result.",
    finding: "The verdict does not list it: the same fault is named in another call, or it follows from another rank's.",
  };

  paged(items, render) {
    const nodes = items.slice(0, CallPanel.PAGE).map(render);
    const rest = items.slice(CallPanel.PAGE);
    if (!rest.length) return nodes;
    const more = element("button", "link", `${rest.length.toLocaleString("en")} more…`);
    more.onclick = () => {
      const next = this.paged(rest, render);
      more.replaceWith(...next);
      if (!next[0].href) next[0].tabIndex = -1;
      next[0].focus();
    };
    return [...nodes, more];
  }

  link(at) {
    return callLink(this.part.number, this.part.calls[at].name);
  }

  value(port, call) {
    const value = named("value", this.part.values[port.value]);
    const [mine, theirs] = [named("statistics", value.target), named("statistics", value.reference)];
    const basis = value.basis === "tensors" ? "from the tensors" : value.basis;
    const error = value.error !== null && value.basis !== "same bits" && `error ${formatError(value.error)}, ${basis}`;
    const state = STATES[value.state];
    const about = [port.role !== "activation" && port.role, value.name, mine.reason, error, state !== "within" && this.part.texts[value.why]];
    const links = (title, all) => {
      const calls = all.filter((at) => at !== call.at);
      return calls.length > 0 && element("div", "links", element("span", "muted", title), ...this.paged(calls, (at) => this.link(at)));
    };
    const [makers, readers] = this.part.links[value.content];
    const label = state && badge(state, state === "over" ? "above the band" : undefined);
    const owner = call !== this.call && element("span", "muted", "of ", this.link(call.at));
    const title = element("div", "bar", element("code", "", element("b", "", port.path)), owner, label, element("span", "muted", about.filter(Boolean).join(" · ")));
    const pictures = value.picture && element("div", "pictures");
    const odd = INDEX.compared ? "NaN, Inf or a mask in one run" : mine.nan_count ? "NaN" : "Inf";
    if (pictures) this.drawPictures(pictures, port.value, value.picture, odd).catch((error) => pictures.append(`The pictures cannot be shown (${error}).`));
    return element(
      "div",
      "value",
      title,
      pictures,
      element("div", "scroll", statisticsTable(mine, theirs)),
      value.measures && element("p", "muted", describeMeasures(named("measures", value.measures))),
      links("Made by", makers),
      links("Read by", readers),
    );
  }

  async drawPictures(frame, number, [block, at], odd) {
    if (this.block?.id !== block) this.block = { id: block, rows: unpack(`pictures-${block}`) };
    const { histogram, maps, where } = named("picture", (await this.block.rows)[at]);
    if (where) frame.before(element("p", "where", element("span", "", INDEX.compared ? "Where it differs" : `Where it is ${odd}`), element("b", "", where)));
    if (maps) {
      const [chosen, dims] = this.map.split(":");
      const onChoose = (now) => address.go({ map: (this.map = `${number}:${now}`) }, "nudge");
      frame.append(new ErrorMap(named("maps", maps), odd, chosen === String(number) && dims?.split(",").map(Number), onChoose).node);
    }
    if (histogram) frame.append(histogramFigure(named("histogram", histogram)));
    if (frame.isConnected) for (const figure of frame.children) figure.redraw();
  }
}

function histogramFigure(histogram) {
  const canvas = Object.assign(element("canvas", "histogram"), { role: "img", ariaLabel: "Histogram" });
  const caption = element("figcaption", "", histogram.reference ? "Values; the reference as a line" : "Values");
  const ends = [formatNumber(histogram.low), "log of counts", formatNumber(histogram.high)].map((text) => element("span", "", text));
  return Object.assign(element("figure", "", caption, canvas, element("div", "ends", ...ends)), { redraw: () => drawHistogram(canvas, histogram) });
}

function statisticsTable(mine, theirs) {
  const columns = { dtype: "dtype", shape: "shape", min: "min", max: "max", mean: "mean", norm: "norm" };
  if ([mine, theirs].some((side) => side?.nan_count || side?.inf_count)) Object.assign(columns, { nan_count: "NaN", inf_count: "Inf" });
  if (theirs && mine.stride !== theirs.stride) columns.stride = "stride";
  const marked = (field) => theirs && mine[field] !== theirs[field] && ["shape", "nan_count", "inf_count"].includes(field);
  const row = (title, side) =>
    element("tr", "", element("th", "", title), ...Object.keys(columns).map((f) => element("td", marked(f) && "differs", formatNumber(side[f]))));
  const head = element("tr", "", ...["", ...Object.values(columns)].map((text) => element("th", "", text)));
  return element("table", "", head, row(INDEX.compared ? "target" : "", mine), theirs && row("reference", theirs));
}

function describeMeasures(measures) {
  const percent = (share) => `${Math.floor(share * 1000) / 10}%`;
  return [
    measures.cosine !== null && `cosine ${measures.cosine.toFixed(6)}`,
    `largest difference ${formatNumber(measures.max_abs_error)}`,
    `${percent(measures.share_equal)} equal`,
    `${percent(measures.share_within_hundredth)} within 1%`,
    measures.first_difference && `first differs at ${measures.first_difference}`,
  ].filter(Boolean).join(" · ");
}

function drawHistogram(canvas, { target, reference }) {
  const pen = sharpContext(canvas);
  const [width, height] = [canvas.clientWidth / target.length, canvas.clientHeight];
  const most = Math.log1p(Math.max(1, ...target, ...(reference ?? [])));
  const top = (count) => height - (Math.log1p(count) / most) * (height - 6);
  Object.assign(pen, { fillStyle: colour("accent"), strokeStyle: colour("ink"), globalAlpha: 0.6 });
  target.forEach((count, bin) => pen.fillRect(bin * width + 0.5, top(count), width - 1, height));
  pen.globalAlpha = 1;
  reference?.forEach((count, bin) => [bin, bin + 1].forEach((edge) => pen.lineTo(edge * width, top(count))));
  pen.stroke();
}
