// Modules by path, each with its calls in order. Only the rows in view exist in the document.

class Tree {
  static ROW = 24;

  constructor(onPick) {
    this.onPick = onPick;
    this.view = byId("tree");
    this.rows = [];
    this.view.onscroll = () => this.draw();
    this.view.onkeydown = (event) => this.key(event);
    byId("search").onkeydown = (event) => {
      if (!["Enter", "ArrowDown"].includes(event.key) || event.isComposing || !this.matches.length) return;
      event.preventDefault();
      this.view.focus({ preventScroll: true });
      this.cursor = this.filtered ? this.rows.find((item) => !item.items) ?? this.matches[0] : this.picked;
      this.onPick(this.cursor);
    };
    new ResizeObserver(() => this.draw()).observe(this.view);
  }

  show(calls) {
    this.calls = calls;
    this.picked = this.cursor = this.built = null;
  }

  filter(search, onlyMarked) {
    setText("search", search);
    byId("only-marked").checked = onlyMarked;
    const words = wordsOf(search);
    if (this.built === String([onlyMarked, words])) return;
    this.built = String([onlyMarked, words]);
    this.picked = this.cursor = null;
    this.view.scrollTop = 0;
    this.build(words, onlyMarked);
  }

  build(words, onlyMarked) {
    this.filtered = onlyMarked || words.length > 0;
    this.matches = [];
    this.modules = new Map([["", { label: "model", items: [], open: true, state: 0, height: null, depth: 0 }]]);
    for (const call of this.calls) {
      if (onlyMarked && !isMarked(call)) continue;
      if (words.length) call.text ??= `${call.name} ${call.module} ${call.op} ${call.source} ${call.code}`.toLowerCase();
      if (!words.every((word) => call.text.includes(word))) continue;
      this.matches.push(call);
      const module = (call.outer = this.module(call.module));
      module.items.push(call);
      call.depth = module.depth + 1;
      if (call.kind === "module") module.note ??= call.op;
      for (let outer = module; outer; outer = outer.outer) {
        outer.state = Math.max(outer.state, call.state);
        outer.outcome = Math.max(outer.outcome ?? 0, call.outcome);
        if (call.height !== null) outer.height = Math.max(outer.height, Number(call.height));
      }
    }
    this.list();
  }

  module(path) {
    if (!this.modules.has(path)) {
      const dot = path.lastIndexOf(".");
      const outer = this.module(path.slice(0, Math.max(dot, 0)));
      const label = path.slice(dot + 1);
      const module = { label, items: [], open: this.filtered, state: 0, height: null, depth: outer.depth + 1, outer };
      outer.items.push(module);
      this.modules.set(path, module);
    }
    return this.modules.get(path);
  }

  list() {
    this.rows = [];
    const add = (item) => {
      this.rows.push(item);
      if (item.open) item.items.forEach(add);
    };
    add(this.modules.get(""));
    byId("rows").style.height = `${this.rows.length * Tree.ROW}px`;
    this.draw();
  }

  // A call that the filter hides leaves the tree as it is.
  pick(call) {
    if (call === this.picked && this.isRevealed) return;
    this.picked = call;
    this.isRevealed = this.view.clientHeight > 0;
    const [count, total] = [this.matches, this.calls].map((calls) => calls.length.toLocaleString("en"));
    const isListed = this.modules.get(call.module)?.items.includes(call);
    byId("count").textContent = this.filtered ? `${count} of ${total} calls${isListed ? "" : ", without the selected one"}` : `${total} calls`;
    if (!isListed) return this.draw();
    this.cursor = call;
    for (let outer = call.outer; outer; outer = outer.outer) outer.open = true;
    this.list();
    this.reveal(this.view.clientHeight / 2);
  }

  reveal(room) {
    const top = this.rows.indexOf(this.cursor) * Tree.ROW;
    const { scrollTop, clientHeight } = this.view;
    if (top < scrollTop) this.view.scrollTop = top - room;
    else if (top + Tree.ROW > scrollTop + clientHeight) this.view.scrollTop = top + Tree.ROW - clientHeight + room;
    this.draw();
  }

  activate(item) {
    this.cursor = item;
    if (!item.items) return this.onPick(item);
    item.open = !item.open;
    this.list();
  }

  key(event) {
    const item = (this.cursor ??= this.rows[0]);
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (move) this.cursor = this.rows[this.rows.indexOf(item) + move] ?? item;
    else if (event.key === "ArrowLeft" && !item.open) this.cursor = item.outer ?? item;
    else if (["Enter", " ", item.open ? "ArrowLeft" : "ArrowRight"].includes(event.key)) this.activate(item);
    else return;
    event.preventDefault();
    this.reveal(0);
    if (move && !this.cursor.items) this.onPick(this.cursor, "nudge");
  }

  draw() {
    const first = Math.max(0, Math.floor(this.view.scrollTop / Tree.ROW) - 5);
    const shown = this.rows.slice(first, first + this.view.clientHeight / Tree.ROW + 12);
    this.view.removeAttribute("aria-activedescendant");
    if (shown.includes(this.cursor)) this.view.setAttribute("aria-activedescendant", "cursor");
    byId("rows").replaceChildren(...shown.map((item, at) => this.row(item, first + at)));
  }

  row(item, at) {
    const label = item.items ? item.label : ["op", "module"].includes(item.kind) ? item.op + repeatOf(item) : item.name;
    const note = item.items ? item.note : item.kind === "module" ? `module, ${item.phase}` : item.stretch;
    const row = element(
      "div",
      `row ${STATES[item.state]}`,
      element("span", "twist", item.items && (item.open ? "▼" : "▶")),
      element("i", "dot"),
      element("span", "label", label),
      element("span", "muted", note),
      element("span", "figure", !INDEX.compared && Number(item.height) === Infinity ? STATE_TEXT[STATES[item.outcome]] : formatError(item.height)),
    );
    Object.assign(row.style, { top: `${at * Tree.ROW}px`, paddingLeft: `${4 + 14 * item.depth}px` });
    Object.assign(row, { role: "treeitem", ariaLevel: item.depth + 1, ariaSelected: item === this.picked });
    row.title = `${item.name ?? label}: ${STATE_TEXT[STATES[item.state]]}`;
    if (item === this.cursor) row.id = "cursor";
    if (item.items) row.ariaExpanded = item.open;
    row.onclick = () => this.activate(item);
    return row;
  }
}
