// What the parts of a page share. Text from a dump enters the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const INDEX = JSON.parse(byId("index").textContent);

// In rising order of concern. A call's `state` is a position in this list.
const STATES = INDEX.states;
const STATE_TEXT = {
  unchecked: INDEX.compared ? "not compared" : "not measured",
  equal: "same bits",
  measured: "finite",
  within: "within the band",
  over: "above the band, not blamed",
  nonfinite: "NaN or Inf",
  culprit: INDEX.compared ? "culprit" : "origin",
};
const isMarked = (call) => call.state >= STATES.indexOf("over");

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const stateColour = (state) => colour({ nonfinite: "over", measured: "accent" }[state] ?? state);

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
  return context;
}
