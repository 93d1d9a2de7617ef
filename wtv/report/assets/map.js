"use strict";
// The map. wtv/report/explorer.py writes its data; users' text only ever becomes text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const canvas = byId("map");
const everyRow = data.ids.map((_, row) => row);
const MARGIN = 14;
const LISTED = 50;

for (const layer of data.layers) {
  layer.xy = new Float32Array(Uint8Array.from(atob(layer.xy), (c) => c.charCodeAt(0)).buffer);
}
// A fixed scramble, so that a file sorted by class does not paint one class over the rest.
const scrambled = (row) => Math.imul(row + 1, 2654435761) >>> 0;
const paintOrder = everyRow.toSorted((a, b) => scrambled(a) - scrambled(b));
const searchable = everyRow.map((row) => {
  const classes = data.columns.filter((c) => c.classes).map((c) => shown(c, row));
  return [data.problems[row], ...classes].join("\n").toLowerCase();
});

const view = { zoom: 1, x: 0, y: 0 };
const state = { layer: null, column: null, inks: [], only: null, lit: [], chosen: null, places: [] };

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function button(action, ...children) {
  const made = element("button", ...children);
  made.type = "button";
  made.addEventListener("click", action);
  return made;
}

function rounded(number) {
  return String(Number.isInteger(number) ? number : Number(number.toPrecision(4)));
}

function shown(column, row) {
  if (column.classes) return column.codes[row].map((code) => column.classes[code]).join("; ");
  return column.numbers[row] === null ? "" : rounded(column.numbers[row]);
}

function extent(values) {
  return values.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);
}

function opening(row) {
  return `${data.ids[row]}: ${data.problems[row].slice(0, 160)}`;
}

// Each problem's place on the canvas, in CSS pixels.
function locate() {
  const sizes = [canvas.clientWidth, canvas.clientHeight];
  const [xs, ys] = [0, 1].map((axis) => {
    const sign = state.layer.signs[axis] * (axis ? -1 : 1);
    const values = everyRow.map((row) => sign * state.layer.xy[2 * row + axis]);
    const [low, high] = extent(values);
    const share = (value) => (high > low ? (value - low) / (high - low) : 0.5);
    const room = sizes[axis] - 2 * MARGIN;
    return values.map((v) => (MARGIN + share(v) * room) * view.zoom + (axis ? view.y : view.x));
  });
  return everyRow.map((row) => [xs[row], ys[row]]);
}

// A problem with several classes is a pie of their colours.
function dot(context, [x, y], radius, inks) {
  const turn = (2 * Math.PI) / inks.length;
  inks.forEach((ink, slice) => {
    context.fillStyle = ink;
    context.beginPath();
    context.moveTo(x, y);
    context.arc(x, y, radius, slice * turn, (slice + 1) * turn);
    context.fill();
  });
}

function draw() {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  state.places = locate();
  const lit = paintOrder.filter((row) => state.lit[row]);
  const size = (count) => Math.min(6, Math.max(1.5, 160 * Math.sqrt(view.zoom / count)));
  for (const row of paintOrder) {
    if (!state.lit[row]) dot(context, state.places[row], size(everyRow.length), ["#eef0f2"]);
  }
  for (const row of lit) dot(context, state.places[row], size(lit.length), state.inks[row]);
  if (state.chosen === null) return;
  context.lineWidth = 2;
  context.beginPath();
  context.arc(...state.places[state.chosen], 9, 0, 2 * Math.PI);
  context.stroke();
}

function swatch(background) {
  const made = element("i");
  made.style.background = background;
  return made;
}

function colourByNumber({ numbers, log }) {
  const { scale, none } = data.inks;
  const warp = log ? Math.log : (value) => value;
  const [low, high] = extent(numbers.filter((value) => value !== null));
  const share = (value) => (high > low ? (warp(value) - warp(low)) / (warp(high) - warp(low)) : 0.5);
  const ink = (value) => scale[Math.round(share(value) * (scale.length - 1))];
  state.inks = numbers.map((value) => [value === null ? none : ink(value)]);
  if (low > high) return [];
  const bar = swatch(`linear-gradient(to right, ${scale.join()})`);
  bar.className = "scale";
  return [element("span", rounded(low)), bar, element("span", rounded(high), log ? " (log scale)" : "")];
}

function colourByClass({ classes, colours, codes }) {
  const { none, other } = data.inks;
  state.inks = codes.map((own) => (own.length ? own.map((code) => colours[code]) : [none]));
  const named = colours.filter((ink) => ink !== other);
  const entries = named.map((ink, code) => legendEntry(classes[code], ink));
  const rest = classes.length - named.length;
  return rest ? [...entries, legendEntry(`${rest} more classes`, other)] : entries;
}

function legendEntry(name, ink) {
  const count = state.inks.filter((inks) => inks.includes(ink)).length;
  const entry = button(() => {
    state.only = state.only === ink ? null : ink;
    for (const each of byId("legend").querySelectorAll("button")) {
      each.setAttribute("aria-pressed", each === entry && state.only !== null);
    }
    filter();
  }, swatch(ink), `${name} (${count.toLocaleString("en")})`);
  entry.title = name;
  return entry;
}

function recolour() {
  state.column = data.columns[byId("colour").value];
  state.only = null;
  const entries = (state.column.classes ? colourByClass : colourByNumber)(state.column);
  if (state.inks.some(([ink]) => ink === data.inks.none)) {
    entries.push(legendEntry("no value", data.inks.none));
  }
  byId("legend").replaceChildren(...entries);
  filter();
}

function filter() {
  const query = byId("search").value.trim().toLowerCase();
  const words = query.split(/\s+/).filter(Boolean);
  const named = (row) => data.ids[row].toLowerCase() === query;
  const matches = (row) => named(row) || words.every((word) => searchable[row].includes(word));
  const allowed = (row) => state.only === null || state.inks[row].includes(state.only);
  state.lit = everyRow.map((row) => matches(row) && allowed(row));
  const narrowed = words.length > 0 || state.only !== null;
  const found = everyRow.filter((row) => narrowed && state.lit[row]);
  const listed = found.toSorted((a, b) => named(b) - named(a)).slice(0, LISTED);
  const counts = [found, everyRow].map((rows) => rows.length.toLocaleString("en"));
  byId("found").textContent = narrowed ? `${counts[0]} of ${counts[1]} problems` : "";
  byId("results").replaceChildren(...listed.map((row) => button(() => choose(row), opening(row))));
  draw();
}

function showLayer() {
  state.layer = data.layers[byId("layer").value];
  byId("layer-name").textContent = state.layer.name;
  byId("layer").setAttribute("aria-valuetext", state.layer.name);
  byId("caption").textContent = state.layer.caption;
  [byId("x-axis").textContent, byId("y-axis").textContent] = state.layer.axes;
}

function mathematics(text) {
  const made = typeset(element("div"), text);
  made.className = "math";
  return made;
}

function choose(row) {
  state.chosen = row;
  const facts = data.columns.filter((column) => shown(column, row) !== "").flatMap((column) => {
    const value = shown(column, row);
    const isFormula = /answer/i.test(column.name) && /[\\^_]/.test(value) && !/\$|\\[([]/.test(value);
    return [element("dt", column.name), element("dd", isFormula ? formula(value, value, false) : mathematics(value))];
  });
  const folded = (name, body) => element("details", element("summary", name), body);
  const texts = data.texts.filter(({ cells }) => cells[row]);
  byId("detail").replaceChildren(
    element("h3", `Problem ${data.ids[row]}`),
    mathematics(data.problems[row]),
    element("dl", ...facts),
    ...texts.map(({ name, cells }) => folded(name, mathematics(cells[row]))),
    folded("the problem as typed", element("pre", data.problems[row])),
  );
  draw();
}

function rowAt({ offsetX, offsetY }) {
  let [best, least] = [null, 12];
  state.places.forEach(([x, y], row) => {
    const distance = Math.hypot(x - offsetX, y - offsetY);
    if (state.lit[row] && distance < least) [best, least] = [row, distance];
  });
  return best;
}

function hover(event) {
  const [row, tip] = [rowAt(event), byId("tip")];
  tip.hidden = row === null;
  if (row === null) return;
  tip.textContent = opening(row);
  tip.style.left = `${Math.min(event.offsetX + 40, canvas.clientWidth - tip.offsetWidth + 24)}px`;
  tip.style.top = `${event.offsetY + 16}px`;
}

function zoom({ offsetX, offsetY }, factor) {
  factor = Math.min(Math.max(view.zoom * factor, 1), 500) / view.zoom;
  view.x = offsetX + (view.x - offsetX) * factor;
  view.y = offsetY + (view.y - offsetY) * factor;
  view.zoom *= factor;
  draw();
}

function saveCoordinates() {
  // An apostrophe keeps a spreadsheet from running an id as a formula.
  const safe = (id) => (/^\s*[-+=@]/.test(id) && Number.isNaN(Number(id)) ? `'${id}` : id);
  const cells = data.ids.map((id) => `"${safe(id).replaceAll('"', '""')}"`);
  const lines = data.layers.flatMap(({ name, xy }) =>
    everyRow.map((row) => `${cells[row]},${name},${xy[2 * row]},${xy[2 * row + 1]}\n`));
  const link = element("a");
  link.href = URL.createObjectURL(new Blob(["id,layer,x,y\n", ...lines], { type: "text/csv" }));
  link.download = "coordinates.csv";
  link.click();
}

let travelled = 0;
canvas.addEventListener("pointerdown", () => (travelled = 0));
canvas.addEventListener("pointermove", (event) => {
  if (!event.buttons) return hover(event);
  travelled += Math.hypot(event.movementX, event.movementY);
  view.x += event.movementX;
  view.y += event.movementY;
  draw();
});
canvas.addEventListener("pointerleave", () => (byId("tip").hidden = true));
canvas.addEventListener("click", (event) => {
  const row = rowAt(event);
  if (row !== null && travelled < 5) choose(row);
});
canvas.addEventListener("dblclick", (event) => zoom(event, event.shiftKey ? 0.5 : 2));
canvas.addEventListener("wheel", (event) => {
  if (!event.ctrlKey && !event.metaKey) return; // plain scrolling moves the page
  event.preventDefault();
  zoom(event, Math.exp(-event.deltaY / 300));
}, { passive: false });
byId("reset").addEventListener("click", () => {
  Object.assign(view, { zoom: 1, x: 0, y: 0 });
  draw();
});
byId("layer").addEventListener("input", () => {
  showLayer();
  draw();
});
byId("colour").addEventListener("change", recolour);
byId("search").addEventListener("input", filter);
byId("save").addEventListener("click", saveCoordinates);

byId("layer").max = data.layers.length - 1;
byId("layer").value = Math.max(0, data.layers.findIndex(({ name }) => name === data.start));
byId("colour").append(...data.columns.map(({ name }, index) => new Option(name, index)));
byId("colour").value = Math.max(0, data.columns.findIndex(({ name }) => name === data.colour));
showLayer();
recolour();
new ResizeObserver(draw).observe(canvas);
