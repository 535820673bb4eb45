// Each call's error, or its norm, along the order of execution.

class Plot {
  static MARGIN = { left: 54, right: 10, top: 24, bottom: 22 };
  static GUTTER = 14; // between the logarithmic scale and the rows for 0 and infinity

  // `onZoom` gets the first and the last call in view as text, which is empty for all.
  constructor(onPick, onZoom) {
    this.onZoom = onZoom;
    this.canvas = byId("plot");
    this.calls = [];
    this.canvas.onpointerdown = (event) => {
      this.dragFrom = event.offsetX;
      this.canvas.setPointerCapture(event.pointerId);
    };
    this.canvas.onpointermove = (event) => (this.dragFrom === undefined ? this.hover(event) : this.drag(event));
    this.canvas.onpointerup = (event) => this.release(event, onPick);
    this.canvas.onpointercancel = () => (this.dragFrom = undefined);
    this.canvas.onpointerleave = hideTip;
    this.canvas.ondblclick = byId("unzoom").onclick = () => onZoom("");
    new ResizeObserver(() => this.draw()).observe(this.canvas);
    byId("plot-card").redraw = () => this.draw();
  }

  show({ calls, stretches }) {
    Object.assign(this, { calls, stretches, picked: null });
    let [low, high] = [Infinity, -Infinity];
    for (const call of calls) {
      const height = Number(call.height);
      if (height > 0 && height < Infinity) {
        low = Math.min(low, height);
        high = Math.max(high, height, Math.min(Number(call.allowed), 1));
      }
    }
    this.high = low > high ? 0 : Math.floor(Math.log10(high)) + 1;
    this.low = low > high ? -8 : Math.max(Math.floor(Math.log10(low)), this.high - 16);
    const present = new Set(calls.filter((call) => call.height !== null).map((call) => STATES[call.state]));
    const keys = [...present].sort((a, b) => STATES.indexOf(b) - STATES.indexOf(a)).map((s) => [s, STATE_TEXT[s]]);
    if (calls.some((call) => call.allowed)) keys.push(["band", "what rounding and inputs explain"]);
    byId("legend").replaceChildren(...keys.map(([key, text]) => element("span", "", element("i", `dot ${key}`), ` ${text}`)));
    const has = (kind) => calls.some((call) => STATES[call.outcome] === kind);
    this.odd = has("nan") === has("inf") ? "NaN, Inf" : has("nan") ? "NaN" : "Inf";
    [this.from, this.to] = [0, calls.length];
  }

  // Returns the zoom, which is dropped if it would hide a call that was just picked.
  pick(call, zoom) {
    const [first, last] = (zoom ?? "").split("-").map(Number);
    const hides = this.picked && call !== this.picked && (call.at < first - 1 || call.at >= last);
    const isZoomed = first >= 1 && first <= last && last <= this.calls.length && !hides;
    [this.from, this.to] = isZoomed ? [first - 1, last] : [0, this.calls.length];
    this.picked = call;
    byId("unzoom").hidden = !isZoomed;
    this.draw();
    return isZoomed ? zoom : "";
  }

  x(at) {
    return Plot.MARGIN.left + ((at + 0.5 - this.from) / (this.to - this.from)) * (this.right - Plot.MARGIN.left);
  }

  at(x) {
    return Math.floor(this.from + ((x - Plot.MARGIN.left) / (this.right - Plot.MARGIN.left)) * (this.to - this.from));
  }

  y(height) {
    const [top, number] = [Plot.MARGIN.top, Number(height)];
    if (number === Infinity) return top;
    if (!number) return this.bottom;
    const share = Math.min(1, Math.max(0, (Math.log10(number) - this.low) / (this.high - this.low)));
    return this.bottom - Plot.GUTTER - share * (this.bottom - top - 2 * Plot.GUTTER);
  }

  draw() {
    this.right = this.canvas.clientWidth - Plot.MARGIN.right;
    this.bottom = this.canvas.clientHeight - Plot.MARGIN.bottom;
    const pen = sharpContext(this.canvas);
    const shown = this.calls.slice(this.from, this.to);
    if (!shown.length || !this.canvas.clientWidth) return;
    this.drawBand(pen, shown);
    this.drawAxes(pen);
    this.drawPoints(pen, shown);
    if (this.picked && this.picked.at >= this.from && this.picked.at < this.to) {
      pen.fillStyle = pen.strokeStyle = colour("accent");
      pen.fillRect(this.x(this.picked.at) - 0.5, Plot.MARGIN.top, 1, this.bottom - Plot.MARGIN.top);
      pen.beginPath();
      if (this.picked.height !== null) pen.arc(this.x(this.picked.at), this.y(this.picked.height), 8, 0, 7);
      pen.stroke();
    }
  }

  // Where several calls share a few pixels, the band shows the median of what they are allowed, or a culprit's own.
  drawBand(pen, shown) {
    const stride = Math.max(1, Math.round((6 * shown.length) / this.right));
    pen.fillStyle = colour("band");
    let top = this.bottom;
    for (let start = 0; start < shown.length; start += stride) {
      const group = shown.slice(start, start + stride);
      const culprits = group.filter((call) => STATES[call.state] === "culprit");
      const allowed = (culprits.length ? culprits : group).map((call) => Number(call.allowed)).filter(Boolean).sort((a, b) => a - b);
      if (allowed.length) top = this.y(allowed[allowed.length >> 1]);
      const edge = culprits.length && !allowed.length ? this.bottom : top;
      const [left, right] = [group[0].at - 0.5, group.at(-1).at + 0.5].map((at) => Math.round(this.x(at)));
      pen.fillRect(left, edge, right - left, this.bottom - edge);
    }
  }

  drawAxes(pen) {
    const { left, top } = Plot.MARGIN;
    const ticks = [[0, "0"], [Infinity, INDEX.compared ? "∞" : this.odd]];
    for (let power = this.high; power >= this.low; power -= Math.ceil((this.high - this.low) / 5)) {
      ticks.push([10 ** power, power ? `1e${power}` : "1"]);
    }
    const [line, muted] = [colour("line"), colour("muted")];
    const write = (text, x, y, align) => Object.assign(pen, { fillStyle: muted, textAlign: align }).fillText(text, x, y);
    for (const [height, text] of ticks) {
      pen.fillStyle = line;
      pen.fillRect(left, Math.round(this.y(height)), this.right - left, 1);
      write(text, left - 7, this.y(height), "right");
    }
    write(`call ${(this.from + 1).toLocaleString("en")}`, left, this.bottom + 14, "left");
    write("click a call, or drag to zoom", (left + this.right) / 2, this.bottom + 14, "center");
    write(this.to.toLocaleString("en"), this.right, this.bottom + 14, "right");
    this.stretches.forEach(([start, name], number) => {
      const end = Math.min(this.to, this.stretches[number + 1]?.[0] ?? this.to);
      const [x, next] = [Math.max(start, this.from), end].map((at) => this.x(at - 0.5));
      if (next - x < 4) return;
      pen.fillStyle = line;
      pen.fillRect(Math.round(x), top - 16, 1, this.bottom - top + 16);
      if (next - x > pen.measureText(name).width + 8) write(name, x + 6, top - 10, "left");
    });
  }

  drawPoints(pen, shown) {
    const usual = shown.length > 20000 ? 1 : shown.length > 300 ? 1.9 : 3;
    STATES.forEach((state, number) => {
      const radius = state === "culprit" ? 5 : usual;
      const taken = new Set(); // one mark for a pixel keeps large steps quick
      pen.fillStyle = colour(state);
      for (const call of shown) {
        if (call.state !== number || call.height === null) continue;
        const [x, y] = [this.x(call.at), this.y(call.height)];
        const pixel = Math.round(x) * 1024 + Math.round(y);
        if (taken.has(pixel)) continue;
        taken.add(pixel);
        pen.beginPath();
        pen.arc(x, y, radius, 0, 7);
        pen.fill();
      }
    });
  }

  nearest({ offsetX, offsetY }) {
    let [best, least] = [null, 16];
    const last = Math.min(this.to - 1, this.at(offsetX + least));
    for (let at = Math.max(this.from, this.at(offsetX - least)); at <= last; at++) {
      const call = this.calls[at];
      const head = STATES[call.state] === "culprit" ? 5 : 0; // its mark is larger
      const distance = Math.hypot(this.x(at) - offsetX, this.y(call.height) - offsetY) - head;
      if (call.height !== null && distance < least) [best, least] = [call, distance];
    }
    return best;
  }

  hover(event) {
    const call = this.nearest(event);
    if (!call) return hideTip();
    const allowed = call.allowed ? `, allowed ${formatError(call.allowed)}` : "";
    const size = INDEX.compared || Number(call.height) < Infinity ? `${INDEX.compared ? "error" : "norm"} ${formatError(call.height)}${allowed}` : "";
    showTip(event, [call.name, `${call.stretch}: ${STATE_TEXT[STATES[INDEX.compared ? call.state : call.outcome]]}`, size].join("\n"));
  }

  drag(event) {
    this.draw();
    const pen = Object.assign(this.canvas.getContext("2d"), { fillStyle: colour("accent"), globalAlpha: 0.15 });
    pen.fillRect(this.dragFrom, Plot.MARGIN.top, event.offsetX - this.dragFrom, this.bottom - Plot.MARGIN.top);
  }

  release(event, onPick) {
    if (this.dragFrom === undefined) return;
    const [left, right] = [this.dragFrom, event.offsetX].sort((a, b) => a - b);
    this.dragFrom = undefined;
    const [from, to] = [Math.max(this.from, this.at(left)), Math.min(this.to, this.at(right) + 1)];
    if (right - left > 5 && from < to) return this.onZoom(`${from + 1}-${to}`);
    const call = this.nearest(event);
    if (call) onPick(call);
    else this.draw();
  }
}
