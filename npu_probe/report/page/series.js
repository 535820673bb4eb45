// The numbers of a monitored run. A position counts the steps of the page, and a bucket holds WIDTH positions.

const { figures: FIGURES, events: EVENTS } = INDEX;
const { width: WIDTH, count: BUCKETS } = INDEX.buckets;
const EVENT_TEXT = {
  nonfinite: "NaN or Inf",
  overflow: "overflow under loss scaling",
  skipped: "update skipped",
  unmeasured: "not measured",
  absent: "absent",
  masked: "Inf, as in a mask",
  partial: "partial: other ranks hold the rest",
};
let STEPS; // by position

async function unpackWords(id) {
  const bytes = new Uint8Array(await inflate(id).arrayBuffer());
  const count = bytes.length / 4;
  const words = new Uint32Array(count);
  for (let at = 0; at < count; at++) {
    words[at] = bytes[at] | (bytes[count + at] << 8) | (bytes[2 * count + at] << 16) | (bytes[3 * count + at] << 24);
  }
  return words;
}

const bucketOf = (position) => Math.floor(position / WIDTH);
const formatFigure = (number) => formatNumber(Number(number.toPrecision(4)));

function spanText(position, width = WIDTH) {
  const first = position - (position % width);
  const last = Math.min(first + width, STEPS.length) - 1;
  return first === last ? `step ${STEPS[first]}` : `steps ${STEPS[first]}-${STEPS[last]}`;
}

// One quantity of one run. Its planes are the lows, the highs and the places of both for each figure, and then the
// count and the first place for each event.
class Sheet {
  static loaded = new Map();

  // The target's, and the reference's if there is one.
  static load(quantity) {
    const number = INDEX.quantities.findIndex(([name]) => name === quantity);
    const read = async (side) =>
      new Sheet(INDEX.quantities[number][1], await unpackWords(`planes-${number}-${side}`), await unpackWords(`histograms-${number}-${side}`));
    if (!Sheet.loaded.has(quantity)) Sheet.loaded.set(quantity, Promise.all((INDEX.compared ? [0, 1] : [0]).map(read)));
    return Sheet.loaded.get(quantity);
  }

  constructor(names, words, histograms) {
    Object.assign(this, { names, words, histograms, floats: new Float32Array(words.buffer) });
    const lows = this.at(FIGURES.length, 0, 0);
    for (let at = 0; at < lows; at++) words[lows + at] ^= words[at];
    const plane = (number) => this.floats.subarray(this.at(number, 0, 0), this.at(number + 1, 0, 0));
    this.figures = FIGURES.filter((name, number) => name === "norm" || plane(number).some((value) => !Number.isNaN(value)));
  }

  at(plane, row, bucket) {
    return (plane * this.names.length + row) * BUCKETS + bucket;
  }

  // The lowest and the highest in a bucket, or nothing.
  extremes(figure, row, bucket) {
    const planes = [FIGURES.indexOf(figure), FIGURES.indexOf(figure) + FIGURES.length];
    if (Number.isNaN(this.floats[this.at(planes[0], row, bucket)])) return [];
    return planes.map((plane) => ({
      value: this.floats[this.at(plane, row, bucket)],
      position: bucket * WIDTH + this.words[this.at(plane + 2 * FIGURES.length, row, bucket)],
    }));
  }

  // In falling order of concern.
  events(row, bucket) {
    const found = [];
    EVENTS.forEach((name, number) => {
      const plane = 4 * FIGURES.length + number;
      const count = this.words[this.at(plane, row, bucket)];
      if (count) found.push({ name, count, position: bucket * WIDTH + this.words[this.at(plane + EVENTS.length, row, bucket)] });
    });
    return found;
  }

  // Each bin's share of the elements, or nothing.
  histogram(row, position) {
    const { histogram_width: width, histogram_count: count } = INDEX.buckets;
    const start = (row * count + Math.floor(position / width)) * INDEX.histogram.bins;
    const roots = [...this.histograms.subarray(start, start + INDEX.histogram.bins)];
    return roots.some(Boolean) ? roots.map((root) => (root / 255) ** 2) : null;
  }

  valueText(figure, row, bucket) {
    const [low, high] = this.extremes(figure, row, bucket);
    if (!low) return "–";
    if (WIDTH === 1) return formatFigure(low.value);
    const texts = [low, high].map(({ value, position }) => `${formatFigure(value)} (step ${STEPS[position]})`);
    return [...new Set(texts)].join(" to ");
  }

  eventsText(row, bucket) {
    const when = ({ count, position }) => (count > 1 ? ` (${count} steps, first ${STEPS[position]})` : ` (step ${STEPS[position]})`);
    return this.events(row, bucket).map((event) => EVENT_TEXT[event.name] + (WIDTH > 1 ? when(event) : "")).join("; ");
  }
}
