// The page's place, which is all that the user has chosen. It lives in the address, so that Reload, Back and a pasted
// link all show it again. Controls only change the place, and `render` makes the page show it.

class Address {
  static PAUSE = 100; // milliseconds between two writes: browsers refuse some hundreds in a row

  // `render(place)` may be async. It returns what it filled in or corrected, which then goes into the address too.
  // `reveal()` scrolls what has changed into view.
  constructor(render, reveal) {
    Object.assign(this, { render, reveal, place: {}, isTyping: false, request: 0 });
    history.scrollRestoration = "manual";
    window.onhashchange = () => this.open();
  }

  static href(place) {
    const entries = Object.entries(place).filter(([, value]) => (value ?? "") !== "");
    return `#${new URLSearchParams(entries)}`.replace(/%3A|%2C/g, decodeURIComponent);
  }

  // Shows the place that the address holds.
  async open() {
    clearTimeout(this.timer);
    this.timer = this.pending = null;
    this.isTyping = false;
    this.place = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
    if ((await this.show()) && location.hash.length > 1) this.reveal();
  }

  // A "jump" is a new entry of the history, and is brought into view. A "nudge", as by an arrow key, replaces the
  // entry. Of several changes in a row that are "typing", only the first makes an entry.
  async go(changes, how = "jump") {
    const isNew = how === "jump" || (how === "typing" && !this.isTyping);
    this.isTyping = how === "typing";
    const before = Address.href(this.place);
    this.place = { ...this.place, ...changes };
    if (isNew && Address.href(this.place) !== before) {
      this.flush();
      history.pushState(null, "", Address.href(this.place));
    }
    if (!(await this.show())) return;
    this.pending = Address.href(this.place);
    this.timer ??= (this.flush(), setTimeout(() => ((this.timer = null), this.flush()), Address.PAUSE));
    if (how !== "typing") this.reveal();
  }

  flush() {
    if (this.pending) history.replaceState(null, "", this.pending);
    this.pending = null;
  }

  // False if a later change has overtaken this one.
  async show() {
    const request = ++this.request;
    try {
      const filled = await this.render(this.place, () => request === this.request);
      if (request !== this.request) return false;
      Object.assign(this.place, filled);
    } catch (error) {
      notifyDamage(error);
    }
    return true;
  }

  // Makes `anchor` lead to a place, which the user can also copy or open in a new tab. Focus then goes to the element
  // of the id `focus`, since the link itself may be gone or out of view.
  link(anchor, changes, focus) {
    anchor.href = Address.href(changes);
    anchor.onclick = async (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      await this.go(changes);
      if (focus) byId(focus).focus({ preventScroll: true });
    };
    return anchor;
  }
}
