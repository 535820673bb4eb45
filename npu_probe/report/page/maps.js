// Where a value differs: a map over two of its dimensions, which the user can choose.

// A cell is a character. This gives 0, a positive number, Infinity, or NaN for a cell that is absent.
function cellValue(cells, at) {
  const { steps, one, absent, infinite } = INDEX.cells;
  const code = cells.charCodeAt(at);
  return code === infinite ? Infinity : code === absent ? NaN : code && 10 ** ((code - one) / steps);
}

const roughly = (number) => `≈ ${Number(number.toPrecision(2)).toExponential(1).replace(/(?<=e.)\d$/, "0$&")}`;
const rangeText = (first, last) => (first === last ? String(first) : `${first}-${last}`);

// Round indices of a dimension, at most `most` of them, and its last.
function indexTicks(size, most) {
  const stride = 2 ** Math.max(0, Math.ceil(Math.log2(size / Math.max(1, most))));
  const ticks = Array.from({ length: Math.ceil(size / stride) }, (_, at) => at * stride);
  return [...ticks.filter((tick) => !tick || size - 1 - tick >= stride * 0.7), ...(size > 1 ? [size - 1] : [])];
}

class ErrorMap {
  static MARGIN = { left: 42, right: 12, top: 6, bottom: 20 };

  // `odd` says what an infinite cell holds. `onChoose` gets the dimensions down and across, and `dims` are such.
  constructor(maps, odd, dims, onChoose) {
    Object.assign(this, { maps, odd, faces: maps.faces.map((face) => named("face", face)) });
    const usable = [...new Set(this.faces.flatMap((face) => face.dims))].sort((a, b) => a - b);
    const first = this.faces[0];
    const isTall = first.counts[0] > first.counts[1]; // the map is wider than it is high
    this.dims = dims && this.face(dims) ? dims : isTall && maps.shape.length > 2 ? first.dims.toReversed() : first.dims;
    this.canvas = Object.assign(element("canvas", "map"), { role: "img", ariaLabel: "Map of the differences" });
    this.canvas.onpointermove = (event) => showTip(event, this.describe(event));
    this.canvas.onpointerleave = hideTip;
    this.selects = this.dims.map((_, side) => {
      const select = element("select", "", ...usable.map((dim) => new Option(`${maps.names[dim]} (${maps.shape[dim]})`, dim)));
      select.ariaLabel = side || this.dims.length === 1 ? "Dimension across" : "Dimension down";
      select.onchange = () => {
        this.choose(side, Number(select.value));
        onChoose(this.dims);
      };
      return select;
    });
    const labels = this.selects.map((select, side) => element("label", "", side || this.dims.length === 1 ? "across " : "down ", select));
    this.node = element("figure", "errors", element("figcaption", "bar", ...labels, this.key()), this.canvas);
    this.node.redraw = () => this.draw();
  }

  key() {
    const { peak, level, is_by_row: isByRow } = this.maps;
    const hasOdd = this.faces[0].cells.includes(String.fromCharCode(INDEX.cells.infinite));
    const blank = level ? `Blank: off by less than ${formatError(level)} of the values' size.` : "Blank: equal.";
    const scale = swatch("linear-gradient(90deg, var(--well), var(--culprit))", 44);
    const key = element("span", "key", peak > 0 && element("span", "", "0", scale, formatNumber(Number(peak.toPrecision(3)))), hasOdd && keyEntry("var(--ink)", this.odd));
    key.title = `The largest difference of ${isByRow ? "a row" : "an element"} in each cell. ${blank}`;
    return key;
  }

  face(dims) {
    return this.faces.find((face) => String(face.dims) === String(dims.toSorted((a, b) => a - b)));
  }

  // The other side makes way if it has the same dimension, or one that has no map with it.
  choose(side, dim) {
    const others = [this.dims[1 - side], this.dims[side], ...this.maps.shape.keys()];
    const choices = this.dims.length === 1 ? [[dim]] : others.map((other) => (side ? [other, dim] : [dim, other]));
    this.dims = choices.find((dims) => this.face(dims)) ?? this.dims;
    this.draw();
  }

  // The number of rows and columns, and the value of a cell.
  grid() {
    const { dims, counts, cells } = this.face(this.dims);
    if (dims.length === 1) return [1, counts[0], (_, column) => cellValue(cells, column)];
    if (dims[0] === this.dims[0]) return [...counts, (row, column) => cellValue(cells, row * counts[1] + column)];
    return [counts[1], counts[0], (row, column) => cellValue(cells, column * counts[1] + row)];
  }

  box() {
    const { left, right, top, bottom } = ErrorMap.MARGIN;
    return [left, top, this.canvas.clientWidth - left - right, this.canvas.clientHeight - top - bottom];
  }

  draw() {
    this.selects.forEach((select, side) => (select.value = this.dims[side]));
    const [pen, [left, top, width, height], [rows, columns, at]] = [sharpContext(this.canvas), this.box(), this.grid()];
    const [x, y] = [(column) => Math.round(left + (column / columns) * width), (row) => Math.round(top + (row / rows) * height)];
    const [finite, infinite] = [colour("culprit"), colour("ink")];
    Object.assign(pen, { fillStyle: colour("well") }).fillRect(left, top, width, height);
    for (let row = 0; row < rows; row++) {
      for (let column = 0; column < columns; column++) {
        const share = at(row, column);
        Object.assign(pen, { fillStyle: share === Infinity ? infinite : finite, globalAlpha: share ? Math.min(1, 0.12 + 0.88 * share ** 0.7) : 0 });
        pen.fillRect(x(column), y(row), x(column + 1) - x(column), y(row + 1) - y(row));
      }
    }
    Object.assign(pen, { globalAlpha: 1, fillStyle: colour("muted"), textAlign: "center" });
    const [down, across] = [this.dims.at(-2), this.dims.at(-1)].map((dim) => this.maps.shape[dim]);
    for (const tick of indexTicks(across, width / (16 + 7 * String(across).length))) {
      const middle = left + ((tick + 0.5) / across) * width;
      pen.fillRect(Math.floor(middle), top + height, 1, 3);
      pen.fillText(tick, Math.min(middle, this.canvas.clientWidth - pen.measureText(tick).width / 2), top + height + 12);
    }
    pen.textAlign = "right";
    for (const tick of down ? indexTicks(down, height / 20) : []) {
      const middle = top + ((tick + 0.5) / down) * height;
      pen.fillRect(left - 3, Math.floor(middle), 3, 1);
      pen.fillText(tick, left - 5, middle);
    }
  }

  describe({ offsetX, offsetY }) {
    const [[left, top, width, height], [rows, columns, at]] = [this.box(), this.grid()];
    const [row, column] = [Math.floor(((offsetY - top) / height) * rows), Math.floor(((offsetX - left) / width) * columns)];
    if (row < 0 || row >= rows || column < 0 || column >= columns) return "";
    const indices = (dim, cell, count) => {
      const start = (number) => Math.floor((number * this.maps.shape[dim]) / count);
      return `${this.maps.names[dim]}: ${rangeText(start(cell), start(cell + 1) - 1)}`;
    };
    const [share, { peak, level, is_by_row: isByRow }] = [at(row, column), this.maps];
    const blank = !INDEX.compared ? `no ${this.odd}` : level ? `off by less than ${formatError(level)} of the values' size` : "no difference";
    const what = share === Infinity ? this.odd : share ? `largest difference${isByRow ? " of a row" : ""} ${roughly(share * peak)}` : blank;
    return [...(this.dims.length > 1 ? [indices(this.dims[0], row, rows)] : []), indices(this.dims.at(-1), column, columns), what].join("\n");
  }
}
