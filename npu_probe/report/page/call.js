// One call: its source line, arguments and values, and where they come from and go.

class CallPanel {
  static PAGE = 6; // values or links that are shown at a time: an optimizer's call can have thousands

  constructor(onPick) {
    this.onPick = onPick;
  }

  show(part, call) {
    this.part = part;
    const state = STATES[call.state];
    const facts = element("dl", "facts");
    const fact = (name, content) => content && facts.append(element("dt", "", name), element("dd", "", content));
    const code = (text) => text && element("code", "", text);
    if (INDEX.compared && call.height !== null) {
      const allowed = call.allowed ? `; rounding and the inputs explain up to ${formatError(call.allowed)}` : "";
      fact("Error", `${formatError(call.height)} (relative L2)${allowed}`);
    }
    if (state === "over") fact("Note", "Not blamed by itself: it may follow from a culprit, or be a partial result that the other run reaches in another order.");
    fact("Source", code(call.source));
    fact("Arguments", code(call.arguments));
    if (call.their_arguments !== null) fact("Reference's", code(call.their_arguments || "no arguments"));
    fact("Flags", call.flags);
    if (INDEX.compared && call.their_name !== call.name) fact("Paired with", code(call.their_name) ?? "nothing");
    fact("Inside", call.parent !== null && this.link(call.parent));
    fact("Forward call", call.forward !== null && this.link(call.forward));
    // The value whose error stands for the call comes first, be it a result or a weight.
    const decides = (port) => INDEX.compared && isMarked(call) && named("value", part.values[named("port", port).value]).error === call.height;
    const values = (title, ports) => {
      const sorted = [...ports].sort((a, b) => decides(b) - decides(a));
      return ports.length ? [element("h3", "", title), ...this.paged(sorted, (port) => this.value(named("port", port), call))] : [];
    };
    const [inputs, outputs] = [values("Inputs", call.inputs), values("Outputs", call.outputs)];
    const atInput = call.inputs.some(decides) && !call.outputs.some(decides);
    byId("call").replaceChildren(
      element("div", "bar", element("span", `badge ${state}`, STATE_TEXT[state]), element("h2", "", call.name)),
      ...(call.code ? [element("pre", "", call.code)] : []),
      facts,
      ...(atInput ? [...inputs, ...outputs] : [...outputs, ...inputs]),
    );
    byId("call").scrollTop = 0;
  }

  paged(items, render) {
    const nodes = items.slice(0, CallPanel.PAGE).map(render);
    const rest = items.slice(CallPanel.PAGE);
    if (!rest.length) return nodes;
    const more = element("button", "link", `${rest.length.toLocaleString("en")} more…`);
    more.onclick = () => more.replaceWith(...this.paged(rest, render));
    return [...nodes, more];
  }

  link(at) {
    const call = this.part.calls[at];
    return Object.assign(element("button", "link", call.name), { onclick: () => this.onPick(call) });
  }

  value(port, call) {
    const value = named("value", this.part.values[port.value]);
    const [mine, theirs] = [named("statistics", value.target), named("statistics", value.reference)];
    const error = value.error === null ? "" : `error ${formatError(value.error)}, ${value.basis === "tensors" ? "from the tensors" : value.basis}`;
    const about = [port.role !== "activation" && port.role, value.name, mine.reason, error].filter(Boolean).join(" · ");
    const links = (title, calls) =>
      calls.length > 0 && element("div", "links", element("span", "muted", title), ...this.paged(calls, (at) => this.link(at)));
    const pictures = value.picture && element("div", "pictures");
    if (pictures) this.drawPictures(pictures, value.picture);
    return element(
      "div",
      "value",
      element("div", "bar", element("code", "", element("b", "", port.path)), element("span", "muted", about)),
      element("div", "scroll", statisticsTable(mine, theirs)),
      value.measures && element("p", "muted", describeMeasures(named("measures", value.measures))),
      pictures,
      links("Made by", [value.producer].filter((at) => at !== null && at !== call.at)),
      links("Read by", this.part.consumers[value.content].filter((at) => at !== call.at)),
    );
  }

  async drawPictures(frame, [block, at]) {
    if (this.block?.id !== block) this.block = { id: block, rows: unpack(`pictures-${block}`) };
    const picture = named("picture", (await this.block.rows)[at]);
    const canvases = [element("canvas", "histogram"), element("canvas", "map")];
    const ends = (...texts) => element("div", "ends", ...texts.map((text) => element("span", "", text)));
    const whose = picture.reference ? "Values: target as bars, reference as a line" : "Values";
    const range = ends(formatNumber(picture.low), "counts on a log scale", formatNumber(picture.high));
    frame.append(element("figure", "", element("figcaption", "", whose), canvases[0], range));
    if (picture.cells) {
      const caption = element("figcaption", "", picture.reference ? "Where they differ" : "Where it is NaN or Inf");
      const scale = picture.peak ? `strongest: ${formatNumber(picture.peak)}` : "";
      frame.append(element("figure", "", caption, canvases[1], ends(picture.axes, scale)));
      drawMap(canvases[1], picture);
    }
    if (frame.isConnected) drawHistogram(canvases[0], picture);
  }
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

// A cell is a hexadecimal digit: its largest difference in 14ths of the peak, or "f" for NaN and Inf.
function drawMap(canvas, { cells, columns }) {
  Object.assign(canvas, { width: columns, height: cells.length / columns });
  const pen = canvas.getContext("2d");
  const [finite, nonfinite] = [colour("culprit"), colour("ink")];
  [...cells].forEach((digit, at) => {
    const level = parseInt(digit, 16);
    Object.assign(pen, { fillStyle: level === 15 ? nonfinite : finite, globalAlpha: Math.min(1, level / 14) });
    pen.fillRect(at % columns, Math.floor(at / columns), 1, 1);
  });
}
