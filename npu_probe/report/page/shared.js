// What the parts of a page share. Text from a dump enters the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const INDEX = JSON.parse(byId("index").textContent);

// In rising order of concern. A call's `state` is a position in this list.
const STATES = INDEX.states?.map(([state]) => state);
const STATE_TEXT = { ...Object.fromEntries(INDEX.states ?? []), ...(!INDEX.compared && { culprit: "origin" }) };
const isMarked = (call) => call.state >= STATES.indexOf("unchecked");
const repeatOf = (call) => call.name.match(/(#\d+)?( \(part \d+\))?$/)[0].replace("#", " #");
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const wordsOf = (text) => text.toLowerCase().split(/\s+/).filter(Boolean);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const swatch = (background, width) => Object.assign(element("i"), { style: `background: ${background}; width: ${width ?? 14}px` });
const keyEntry = (background, text) => element("span", "", swatch(background), text);
const badge = (state, text = STATE_TEXT[state]) => element("span", `state ${state}`, element("i", "dot"), text);

// Setting the same text again would end a composition in an input method.
function setText(id, text) {
  if (byId(id).value !== text) byId(id).value = text;
}

function notify(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

const notifyDamage = (error) => notify(`This cannot be shown (${error}). The file may be damaged, or the browser older than 2023.`);

function showTip({ clientX, clientY }, text) {
  const [tip, onLeft] = [byId("tip"), clientX < innerWidth / 2];
  Object.assign(tip, { hidden: !text, textContent: text.trim() });
  tip.style.left = onLeft ? `${clientX + 14}px` : "";
  tip.style.right = onLeft ? "" : `${document.documentElement.clientWidth - clientX + 14}px`;
  tip.style.top = `${Math.min(clientY + 10, innerHeight - tip.offsetHeight)}px`;
}

const hideTip = () => (byId("tip").hidden = true);
document.addEventListener("scroll", hideTip, true);

// An element that holds a canvas has a method `redraw`, for when the window's size or the theme changes.
const DARK = matchMedia("(prefers-color-scheme: dark)"); // held, or its listener could be collected with it
window.onresize = DARK.onchange = () => {
  for (const node of document.querySelectorAll("figure, .card")) if (node.offsetParent) node.redraw?.();
};

// JSON has no infinity, and a double cannot hold every int64, so such numbers come as text.
function formatNumber(number) {
  if (number === null || number === undefined) return "–";
  if (typeof number === "string" || (Number.isInteger(number) && Math.abs(number) < 1e9)) return String(number);
  const size = Math.abs(number);
  return size >= 1e-3 && size < 1e5 ? String(Number(number.toPrecision(5))) : number.toExponential(3);
}

function formatError(error) {
  if (error === null) return "";
  return Number(error) === Infinity ? "∞" : error === 0 ? "0" : error.toExponential(1).replace(/(?<=e.)\d$/, "0$&");
}

// The bulk of the data is gzipped, and is unpacked only when it is looked at.
function inflate(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

const unpack = async (id) => inflate(id).json();

// Rows are arrays, whose fields the index names.
const named = (kind, row) => row && Object.fromEntries(INDEX.fields[kind].map((field, at) => [field, row[at]]));

// Returns a context whose unit is the CSS pixel.
function sharpContext(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(context, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
}

// Without as much of its start as it takes to fit.
function shortened(pen, name, width) {
  let text = name.slice(-100);
  while (text.length > 2 && pen.measureText(text).width > width) text = `…${text.slice(2)}`;
  return text;
}
