// The heat map and the line charts. They share their horizontal axis.

const HEAT = {
  change: ["lowest", "lower", "well", "higher", "highest"],
  size: ["#fdf3c0", "#a5db9a", "#3db5b0", "#2a74b8", "#26308c"],
};
const LARGEST_CHANGE = 1.5; // in powers of ten
const eventInks = () =>
  ({ nonfinite: colour("ink"), overflow: "#c026d3", skipped: "#e0a5ee", unmeasured: "#8a6d3b", absent: colour("grey"), partial: "#d9b310" });
const heatStops = (colouring) => HEAT[colouring].map((stop) => (stop.startsWith("#") ? stop : colour(stop)));
const eventKey = (seen) => Object.entries(eventInks()).flatMap(([name, ink]) => (seen.has(name) ? [keyEntry(ink, EVENT_TEXT[name])] : []));
// A zero or an overflow has no logarithm, so it stands just beyond the range of float32.
const power = (value) => Math.min(39, Math.max(-46, Math.log10(Math.abs(value))));
const median = (numbers) => numbers.sort((a, b) => a - b)[numbers.length >> 1];
const roundUp = (least) => [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(least))).find((each) => each >= least);

class Chart {
  static TOP = 8;

  // A subclass has `paint`, and `find`, which gives the row, position and text under the pointer.
  constructor(id, onPick) {
    this.canvas = byId(id);
    this.canvas.onpointermove = (event) => showTip(event, this.find(event)?.text.filter(Boolean).join("\n") ?? "");
    this.canvas.onpointerleave = hideTip;
    this.canvas.onclick = (event) => {
      const found = this.find(event);
      if (found) onPick(found, event.shiftKey);
    };
  }

  x(position) {
    return this.left + ((position + 0.5) / (BUCKETS * WIDTH)) * (this.right - this.left);
  }

  write(text, x, y, textAlign, ink = "muted") {
    Object.assign(this.pen, { fillStyle: colour(ink), textAlign }).fillText(text, x, y);
  }

  fill(fillStyle, ...box) {
    Object.assign(this.pen, { fillStyle }).fillRect(...box);
  }

  draw(position) {
    const { clientWidth, clientHeight } = this.canvas;
    Object.assign(this, { left: Math.round(Math.min(230, clientWidth / 4)), right: clientWidth - 16, bottom: clientHeight - 22 });
    this.pen = sharpContext(this.canvas);
    this.paint(position);
    const stride = roundUp(Math.max(1, (STEPS.length * 90) / (this.right - this.left)));
    for (let at = 0; at < STEPS.length; at += stride) {
      this.fill(colour("muted"), Math.round(this.x(at)), this.bottom, 1, 4);
      this.write(at ? STEPS[at] : `step ${STEPS[0]}`, this.x(at), this.bottom + 13, "center");
    }
  }
}

// Where rows or buckets outnumber the pixels, a tile shows the cell of most concern among those that it covers.
class HeatMap extends Chart {
  static OTHERS = 330; // the height that its controls and the trend lines take, which are to be in view with it

  show(sheet, figure, rows, colouring) {
    Object.assign(this, { sheet, figure, rows, colouring });
    const height = Math.min(450, Math.max(180, innerHeight - HeatMap.OTHERS));
    this.bands = Math.min(rows.length, Math.floor(height / 3));
    this.bandHeight = Math.min(18, Math.floor(height / this.bands));
    this.canvas.style.height = `${Chart.TOP + this.bands * this.bandHeight + 22}px`;
    this.columns = Math.max(1, Math.min(BUCKETS, Math.floor(this.canvas.clientWidth / 2.6)));
    this.tiles = [];
    const seen = new Set();
    rows.forEach((row, place) => {
      for (const cell of this.cells(row)) {
        const at = this.band(place) * this.columns + this.column(cell.bucket);
        if (!(this.tiles[at]?.concern >= cell.concern)) this.tiles[at] = cell;
        seen.add(cell.event).add(cell.partial && "partial");
      }
    });
    const sizes = this.tiles.filter((tile) => !tile.event && tile.value).map((tile) => power(tile.value));
    this.low = Math.floor(sizes.reduce((a, b) => Math.min(a, b), sizes[0] ?? 0));
    this.high = Math.floor(sizes.reduce((a, b) => Math.max(a, b), this.low)) + 1;
    const factor = Math.round(10 ** LARGEST_CHANGE);
    const ends = colouring === "change" ? [`÷${factor}`, `×${factor}`] : [`1e${this.low}`, `1e${this.high}`];
    byId("map-key").replaceChildren(
      element("span", "", ends[0], swatch(`linear-gradient(90deg, ${heatStops(colouring)})`, 150), ends[1]),
      ...eventKey(seen),
    );
  }

  band(place) {
    return Math.floor((place * this.bands) / this.rows.length);
  }

  column(bucket) {
    return Math.floor((bucket * this.columns) / BUCKETS);
  }

  // Lows are held against the median low and highs against the median high, so that steady noise has no colour.
  cells(row) {
    const buckets = Array.from({ length: BUCKETS }, (_, bucket) => this.sheet.extremes(this.figure, row, bucket));
    const usual = [0, 1].map((side) => median(buckets.filter((each) => each.length).map((each) => power(each[side].value))));
    return buckets.map((extremes, bucket) => {
      const [low, high] = extremes.map((each, side) => ({ ...each, change: power(each.value) - usual[side] }));
      const furthest = low && (-low.change > Math.max(high.change, 0) || low.change > Math.abs(high.change) ? low : high);
      const events = this.sheet.events(row, bucket);
      const cell = { row, bucket, position: bucket * WIDTH, ...furthest, partial: events.some(({ name }) => name === "partial") };
      const event = events.find(({ name }) => name !== "partial" && name !== "masked");
      cell.concern = furthest ? Math.abs(cell.change) : -1;
      // Any event but NaN or Inf gives way to a threefold change.
      const concern = event?.name === "nonfinite" ? 1e3 + 1 / (1 + event.position) : 0.5;
      return event && concern > cell.concern ? { ...cell, event: event.name, position: event.position, concern } : cell;
    });
  }

  shades() {
    const pen = new OffscreenCanvas(101, 1).getContext("2d");
    pen.fillStyle = pen.createLinearGradient(0, 0, 101, 0);
    heatStops(this.colouring).forEach((stop, at, all) => pen.fillStyle.addColorStop(at / (all.length - 1), stop));
    pen.fillRect(0, 0, 101, 1);
    const { data } = pen.getImageData(0, 0, 101, 1);
    return Array.from({ length: 101 }, (_, at) => `rgb(${data.subarray(4 * at, 4 * at + 3).join()})`);
  }

  paint(position) {
    const [shades, events] = [this.shades(), eventInks()];
    const edge = (column) => Math.round(this.left + (column / this.columns) * (this.right - this.left));
    const top = (band) => Chart.TOP + band * this.bandHeight;
    this.tiles.forEach((tile, at) => {
      const [column, y] = [at % this.columns, top(Math.floor(at / this.columns))];
      const share = this.colouring === "change" ? 0.5 + tile.change / LARGEST_CHANGE / 2 : (power(tile.value) - this.low) / (this.high - this.low);
      const shade = events[tile.event] ?? shades[Math.round(100 * Math.min(1, Math.max(0, share)))] ?? "transparent";
      this.fill(shade, edge(column), y, edge(column + 1) - edge(column), this.bandHeight);
      if (tile.partial) this.fill(events.partial, edge(column), y, edge(column + 1) - edge(column), 1);
    });
    const middle = (row) => (this.rows.includes(row) ? top(this.band(this.rows.indexOf(row)) + 0.5) : NaN);
    const taken = [];
    for (const row of [...this.picked.toReversed(), ...this.rows.filter((_, at) => at % Math.ceil(this.rows.length / 150) === 0)]) {
      const y = middle(row);
      if (Number.isNaN(y) || taken.some((other) => Math.abs(other - y) < 12)) continue;
      taken.push(y);
      this.write(shortened(this.pen, this.sheet.names[row], this.left - 8), this.left - 6, y, "right", this.picked.includes(row) ? "accent" : "muted");
    }
    const ring = (row, at, ink, radius) => {
      Object.assign(this.pen, { strokeStyle: colour(ink), lineWidth: 1.5 }).beginPath();
      this.pen.arc((edge(this.column(bucketOf(at))) + edge(this.column(bucketOf(at)) + 1)) / 2, middle(row), radius, 0, 7);
      this.pen.stroke();
    };
    for (const [row, at] of this.marks) ring(row, at, "culprit", 9);
    ring(this.picked.at(-1), position, "accent", 12);
  }

  // A small tile is hard to hit, so one of clearly more concern nearby is taken in its place.
  find({ offsetX, offsetY }) {
    const tileAt = (x, y) => {
      const column = Math.floor(((x - this.left) / (this.right - this.left)) * this.columns);
      return column >= 0 && column < this.columns && this.tiles[Math.floor((y - Chart.TOP) / this.bandHeight) * this.columns + column];
    };
    let tile = tileAt(Math.max(offsetX, this.left), offsetY);
    if (!tile) return null;
    for (const [x, y] of [[-2, 0], [2, 0], [0, -2], [0, 2]]) {
      const near = tileAt(offsetX + x, offsetY + y);
      if (near?.concern > tile.concern + 0.5) tile = near;
    }
    const { row, bucket, position, change } = tile;
    const against = change === undefined ? "" : `${Number((10 ** change).toPrecision(3))} times the row's median`;
    const text = [this.sheet.names[row], spanText(position), `${this.figure} ${this.sheet.valueText(this.figure, row, bucket)}`];
    return { row, position, text: [...text, tile.value && against, this.sheet.eventsText(row, bucket)] };
  }
}

// A line passes through the low and the high of each bucket, each at its own step.
class Lines extends Chart {
  // Each line has a sheet, a figure, a row, a name and an ink.
  show(lines, wantsLog) {
    this.lines = lines;
    for (const line of lines) {
      line.buckets = Array.from({ length: BUCKETS }, (_, bucket) => line.sheet.extremes(line.figure, line.row, bucket));
      line.events = line.buckets.map((_, bucket) => line.sheet.events(line.row, bucket).find(({ name }) => name !== "masked"));
    }
    const values = lines.flatMap((line) => line.buckets.flat().map(({ value }) => value)).filter(Number.isFinite);
    this.log = wantsLog && values.some(Boolean) && values.every((value) => value >= 0);
    this.hasZero = this.log && values.includes(0);
    const heights = this.log ? values.filter(Boolean).map(Math.log10) : values;
    [this.low, this.high] = [Math.min, Math.max].map((pick) => heights.reduce((a, b) => pick(a, b), heights[0] ?? 0));
    if (this.low === this.high) this.high += this.log ? 1 : Math.abs(this.low) || 1;
    const seen = new Set(lines.flatMap((line) => line.events.map((event) => event?.name)));
    byId(`${this.canvas.id}-key`).replaceChildren(
      ...lines.map((line) => keyEntry(line.ink, line.name)),
      ...eventKey(seen),
    );
  }

  y(value) {
    const [top, bottom] = [Chart.TOP + 10, this.bottom - (this.hasZero ? 18 : 4)];
    const share = ((this.log ? Math.log10(value) : value) - this.low) / (this.high - this.low);
    return Math.max(Chart.TOP, Math.min(this.bottom - 2, bottom - share * (bottom - top)));
  }

  ticks() {
    const multiples = (low, high, stride) =>
      Array.from({ length: 6 }, (_, at) => (Math.ceil(low / stride) + at) * stride).filter((each) => each <= high);
    const span = this.high - this.low;
    if (this.log && span >= 2) return multiples(this.low, this.high, Math.ceil(span / 5)).map((each) => 10 ** each);
    const [low, high] = this.log ? [10 ** this.low, 10 ** this.high] : [this.low, this.high];
    if (!this.log || span < 0.7) return multiples(low, high, roundUp((high - low) / 5));
    return [0, 1, 2].flatMap((at) => [1, 3].map((factor) => factor * 10 ** (Math.floor(this.low) + at))).filter((each) => each >= low && each <= high);
  }

  paint(position) {
    for (const value of [...this.ticks(), ...(this.hasZero ? [0] : [])]) {
      this.fill(colour("line"), this.left, Math.round(this.y(value)), this.right - this.left, 1);
      this.write(formatFigure(value).replace(".000e", "e"), this.left - 6, this.y(value), "right");
    }
    this.fill(colour("grey"), Math.round(this.x(position)), Chart.TOP, 1, this.bottom - Chart.TOP);
    const [inks, width] = [eventInks(), Math.max(2, (this.right - this.left) / BUCKETS)];
    this.lines.forEach(({ events }, number) => {
      const height = Math.max(2, 10 / this.lines.length);
      events.forEach((event, bucket) => event && this.fill(inks[event.name], Math.floor(this.x(bucket * WIDTH - 0.5)), number * height, Math.ceil(width), height));
    });
    for (const { buckets, ink } of this.lines.toReversed()) {
      Object.assign(this.pen, { strokeStyle: ink, lineWidth: WIDTH > 1 ? 1 : 1.5, lineJoin: "round" }).beginPath();
      buckets.forEach((extremes, bucket) => {
        extremes.toSorted((a, b) => a.position - b.position).forEach(({ value, position: at }, number) => {
          const point = [this.x(at), this.y(value)];
          if (number || buckets[bucket - 1]?.length) return this.pen.lineTo(...point);
          this.pen.moveTo(...point);
          this.fill(ink, point[0] - 1.5, point[1] - 1.5, 3, 3); // a lone point makes no line
        });
      });
      this.pen.stroke();
    }
  }

  // The nearest point, if the pointer is close to one.
  find({ offsetX, offsetY }) {
    let position = Math.floor(((offsetX - this.left) / (this.right - this.left)) * BUCKETS * WIDTH);
    if (position < 0 || position >= STEPS.length) return null;
    let least = 8;
    for (const point of this.lines.flatMap((line) => line.buckets.flat())) {
      const distance = Math.hypot(this.x(point.position) - offsetX, this.y(point.value) - offsetY);
      if (distance < least) [position, least] = [point.position, distance];
    }
    const bucket = bucketOf(position);
    const texts = this.lines.map(({ sheet, figure, row, name }) => `${name}: ${sheet.valueText(figure, row, bucket)} ${sheet.eventsText(row, bucket)}`);
    return { position, text: [spanText(position), ...texts] };
  }
}
