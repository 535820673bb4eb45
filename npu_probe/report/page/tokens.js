// Modules by tokens: the relative error of each module's result at each token, under the tokens' log-probabilities.
// A column is a sequence with a first and a last position, which differ only if there are thousands of tokens.

class TokenView {
  static ROW = 15;
  static BARS = 64;

  constructor() {
    [this.axis, this.canvas, this.frame] = ["token-axis", "token-map", "token-rows"].map(byId);
    this.frame.onscroll = () => this.drawRows();
    this.frame.onkeydown = (event) => this.key(event);
    for (const canvas of [this.axis, this.canvas]) {
      canvas.onpointermove = (event) => showTip(event, this.describe(...this.find(event)).join("\n"));
      canvas.onpointerleave = hideTip;
      canvas.onclick = (event) => this.select(...this.find(event));
    }
    byId("sequence").onchange = (event) => address.go({ sequence: event.target.value });
    byId("modules").oninput = (event) => address.go({ modules: event.target.value }, "typing");
    byId("tokens-view").redraw = () => this.draw();
  }

  show(part, data, place) {
    Object.assign(this, { part, data: data ?? { columns: [], rows: [], marks: [], unit: 1e-8 } });
    const { columns, rows, marks, unit } = this.data;
    const sequences = [...new Set(columns.map(([sequence]) => String(sequence)))];
    const chosen = sequences.includes(place.sequence) ? place.sequence : "";
    byId("sequence").replaceChildren(new Option("all sequences", ""), ...sequences.map((each) => new Option(`sequence ${each}`, each)));
    byId("sequence").value = chosen;
    setText("modules", place.modules ?? "");
    this.columns = [...columns.keys()].filter((at) => !chosen || String(columns[at][0]) === chosen);
    const words = wordsOf(place.modules ?? "");
    const all = rows.map(([at, cells]) => ({ call: part.calls[at], cells, name: (part.calls[at].module || "the model") + repeatOf(part.calls[at]) }));
    this.rows = all.filter(({ name }) => words.every((word) => name.toLowerCase().includes(word)));
    this.low = Math.log10(Math.max(unit, 1e-8));
    const has = (kind) => all.some(({ cells }) => cells.includes(String.fromCharCode(INDEX.cells[kind])));
    const scale = swatch("linear-gradient(90deg, var(--well), color-mix(in srgb, var(--culprit) 38%, var(--well)), var(--culprit))", 90);
    byId("tokens-key").replaceChildren(
      element("span", "", `relative error ${formatError(10 ** this.low)}`, scale, "1"),
      ...(has("infinite") ? [keyEntry("var(--ink)", "NaN or Inf in one run")] : []),
      ...(has("absent") ? [keyEntry("var(--grey)", "not in both runs")] : []),
    );

    // It opens at the first culprit's first wrong token.
    const [module, ...first] = marks[0] ?? [];
    const [sequence, position] = place.token ? place.token.split(":").map(Number) : first;
    const row = this.rows.find(({ call }) => (place.token ? call.name === place.call : call.module === module));
    const isNew = row?.call !== this.row?.call;
    this.row = row ?? null;
    this.column = this.columns.find((at) => columns[at][0] === sequence && columns[at][1] <= position && position <= columns[at][2]);
    byId("token-height").style.height = `${this.rows.length * TokenView.ROW}px`;
    const [token, error, score] = this.describe(this.row, this.column);
    const hint = !data ? "This step has no values by token on this page." : "Click a cell to select it. Rows are in order of completion.";
    const link = this.row && callLink(part.number, this.row.call.name);
    byId("token").replaceChildren(...(token ? [element("b", "", token), link, element("span", "", error), element("span", "muted", score)].filter(Boolean) : [hint]));
    this.draw();
    if (row && isNew) this.scrollTo(this.rows.indexOf(row) * TokenView.ROW);
  }

  scrollTo(top) {
    const { scrollTop, clientHeight } = this.frame;
    if (top < scrollTop || top + TokenView.ROW > scrollTop + clientHeight) this.frame.scrollTop = top - clientHeight / 2;
  }

  select(row, column, how) {
    if (column === undefined) return;
    const call = (row ?? this.row)?.call;
    address.go({ token: this.data.columns[column].slice(0, 2).join(":"), ...(call && { call: call.name, map: "" }) }, how);
  }

  key(event) {
    const [across, down] = ARROWS[event.key] ?? [];
    if (across === undefined) return;
    event.preventDefault();
    const step = (items, item, by) => items[items.indexOf(item) + by] ?? (items.includes(item) ? item : items[0]);
    this.select(step(this.rows, this.row, down), step(this.columns, this.column, across), "nudge");
  }

  x(place) {
    return Math.round(this.left + (place / this.columns.length) * (this.right - this.left));
  }

  // The row and the column under the pointer. Of several columns in one pixel, it is the worst.
  find({ offsetX, offsetY, target }) {
    const row = target === this.canvas ? this.rows[Math.floor((offsetY + this.frame.scrollTop) / TokenView.ROW)] : undefined;
    const place = (x) => Math.floor(((x - this.left) / (this.right - this.left)) * this.columns.length);
    const near = offsetX < this.left ? [] : this.columns.slice(place(offsetX), Math.max(place(offsetX) + 1, place(offsetX + 1)));
    const size = (column) => (row ? cellValue(row.cells, column) : Math.abs(this.difference(column))) || 0;
    return [row, near.sort((a, b) => size(b) - size(a))[0]];
  }

  difference(column) {
    const [, , target, reference] = this.data.scores?.[column] ?? [];
    return target === reference ? 0 : Number(target) - Number(reference);
  }

  // Three texts: the token, the row's error there, and the log-probabilities.
  describe(row, column) {
    if (column === undefined) return [];
    const [sequence, first, last] = this.data.columns[column];
    const error = row && cellValue(row.cells, column);
    const size = Number.isNaN(error) ? "not in both runs" : error === Infinity ? "NaN or Inf in one run" : error ? `error ${roughly(error)}` : "no difference";
    const [position, id, ...sides] = this.data.scores?.[column] ?? [];
    const [target, reference] = sides.map(formatNumber);
    return [
      `sequence ${sequence}, position ${rangeText(first, last)}`,
      row ? `${size} in ${row.name}` : "",
      sides.length ? `log-probability of token ${id} at position ${position}: ${target}, and ${reference} in the reference` : "",
    ];
  }

  draw() {
    if (!this.data) return;
    this.axis.style.height = `${(this.data.scores ? TokenView.BARS : 0) + 36}px`;
    this.left = Math.min(300, Math.round(this.axis.clientWidth / 3));
    this.right = Math.min(this.axis.clientWidth - 20, this.left + 48 * this.columns.length);
    this.starts = [...this.columns.keys()].filter((place) => this.data.columns[this.columns[place]][0] !== this.data.columns[this.columns[place - 1]]?.[0]);
    this.drawAxis();
    this.drawRows();
  }

  drawAxis() {
    const [pen, bottom] = [sharpContext(this.axis), this.axis.clientHeight];
    const write = (text, x, y, textAlign) => Object.assign(pen, { fillStyle: colour("muted"), textAlign }).fillText(text, x, y);
    if (this.data.scores) {
      const sizes = this.columns.map((column) => Math.abs(this.difference(column)));
      const most = sizes.reduce((a, b) => (b > a && b < Infinity ? b : a), 0);
      write("difference in the log-probability of the next token", this.left - 8, TokenView.BARS / 2 - 6, "right");
      write(`from 0 to ${formatError(most)}`, this.left - 8, TokenView.BARS / 2 + 9, "right");
      Object.assign(pen, { fillStyle: colour("line") }).fillRect(this.left, TokenView.BARS, this.right - this.left, 1);
      pen.fillStyle = colour("accent");
      sizes.forEach((size, place) => {
        const height = size && Math.max(1, Math.min(1, size / most) * (TokenView.BARS - 4));
        pen.fillRect(this.x(place), TokenView.BARS, Math.max(1, this.x(place + 1) - this.x(place) - 1), -height);
      });
    }
    write("position", this.left - 8, bottom - 8, "right");
    this.starts.forEach((start, number) => {
      const end = this.starts[number + 1] ?? this.columns.length;
      const [sequence, width] = [this.data.columns[this.columns[start]][0], this.x(end) - this.x(start)];
      if (width > 24) write(width > 80 ? `sequence ${sequence}` : sequence, this.x(start) + 3, bottom - 23, "left");
      for (const tick of width > 60 ? indexTicks(end - start, width / (end - start > 99 ? 44 : 24)) : []) {
        const isLast = tick === end - start - 1 && number < this.starts.length - 1 && width / (end - start) < 20;
        if (!isLast) write(this.data.columns[this.columns[start + tick]][1], (this.x(start + tick) + this.x(start + tick + 1)) / 2, bottom - 8, "center");
      }
    });
  }

  // Only the rows in view are drawn.
  drawRows() {
    const { scrollTop, clientHeight } = this.frame;
    this.canvas.style.height = `${Math.min(clientHeight, this.rows.length * TokenView.ROW)}px`;
    const [pen, first] = [sharpContext(this.canvas), Math.floor(scrollTop / TokenView.ROW)];
    const inks = Object.fromEntries(["well", "culprit", "ink", "grey", "muted", "accent", "card"].map((name) => [name, colour(name)]));
    const fill = (ink, globalAlpha, ...box) => Object.assign(pen, { fillStyle: inks[ink] ?? ink, globalAlpha }).fillRect(...box);
    this.rows.slice(first, first + clientHeight / TokenView.ROW + 2).forEach((row, number) => {
      const top = (first + number) * TokenView.ROW - scrollTop;
      fill("well", 1, this.left, top, this.right - this.left, TokenView.ROW - 1);
      let error = NaN; // the worst among the columns that share a pixel
      this.columns.forEach((column, place) => {
        const own = cellValue(row.cells, column);
        if (own > error || Number.isNaN(error)) error = own;
        const width = this.x(place + 1) - this.x(place);
        if (!width) return;
        const share = Math.min(1, Math.max(0, 1 - Math.log10(error) / this.low)) ** 1.4;
        const [ink, alpha] = error === Infinity ? ["ink", 1] : Number.isNaN(error) ? ["grey", 1] : ["culprit", share];
        fill(ink, alpha, this.x(place), top, width, TokenView.ROW - 1);
        error = NaN;
      });
      for (const start of this.starts.length * 8 < this.right - this.left ? this.starts.slice(1) : []) fill("card", 1, this.x(start) - 1, top, 3, TokenView.ROW);
      const isCulprit = CULPRITS.length && this.data.marks.some(([module]) => module === row.call.module);
      Object.assign(pen, { globalAlpha: 1, textAlign: "right", fillStyle: isCulprit ? inks.culprit : row === this.row ? inks.accent : inks.muted });
      pen.fillText(shortened(pen, row.name, this.left - 10), this.left - 8, top + TokenView.ROW / 2);
    });
    const place = this.columns.indexOf(this.column);
    if (place < 0) return;
    const [top, height] = this.row ? [this.rows.indexOf(this.row) * TokenView.ROW - scrollTop, TokenView.ROW - 1] : [0, clientHeight];
    Object.assign(pen, { strokeStyle: inks.accent, lineWidth: 2 }).strokeRect(this.x(place) - 1, top - 1, this.x(place + 1) - this.x(place) + 2, height + 2);
  }
}
