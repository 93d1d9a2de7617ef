"use strict";
// What the map shows, and where each dot then lies. Nothing here touches the page.

const MOST_ZOOM = 1000;

const view = {
  layer: null,
  column: null,
  only: null, // the one class to show
  query: "",
  chosen: null, // the row of the open problem
  // How far the view is zoomed in, and its centre as shares of the whole map from the top left.
  zoom: { k: 1, x: 0.5, y: 0.5 },
  // These follow from the above, by `narrow`.
  inks: [],
  matches: [],
  lit: [], // the matches, in the order of painting: those without a value lie underneath
  dimmed: [],
};

const isNarrowed = () => view.only !== null || view.query.trim() !== "";

function narrow() {
  view.column.inks ??= inksOf(view.column);
  view.inks = view.column.inks;
  view.matches = matchingRows(view.query, view.column, view.only);
  const isLit = new Uint8Array(everyRow.length);
  for (const row of view.matches) isLit[row] = 1;
  const lit = paintOrder.filter((row) => isLit[row]);
  const hasNoValue = (row) => view.inks[row][0] === mapData.inks.none;
  view.lit = [...lit.filter(hasNoValue), ...lit.filter((row) => !hasNoValue(row))];
  view.dimmed = paintOrder.filter((row) => !isLit[row]);
}

// Zoom to `k` around (x, y), as nearly as the map's edges allow.
function setZoom(k, x, y) {
  const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
  const short = (number) => Number(number.toFixed(7)); // so that an address holds the very view
  const factor = short(clamp(k, 1, MOST_ZOOM));
  const inside = (centre) => short(clamp(centre, 0.5 / factor, 1 - 0.5 / factor));
  view.zoom = { k: factor, x: inside(x), y: inside(y) };
}

// A dot's place as shares of the whole map from the top left.
function sharesOf(row) {
  const { xs, ys, xRange, yRange } = placesOf(view.layer);
  return [
    (xs[row] - xRange[0]) / (xRange[1] - xRange[0]),
    (yRange[1] - ys[row]) / (yRange[1] - yRange[0]),
  ];
}

// The scales that put the visible part of the map into `area`.
function scalesFor({ left, right, top, bottom }) {
  const { xRange, yRange } = placesOf(view.layer);
  const { k, x, y } = view.zoom;
  const visible = (from, to, centre) =>
    [centre - 0.5 / k, centre + 0.5 / k].map(d3.scaleLinear([from, to]));
  return {
    x: d3.scaleLinear(visible(xRange[0], xRange[1], x), [left, right]),
    y: d3.scaleLinear(visible(yRange[1], yRange[0], y), [top, bottom]),
  };
}

// Those of `rows` that are in view, with their places in `area`.
function visibleDots(rows, area) {
  const { xs, ys } = placesOf(view.layer);
  const scales = scalesFor(area);
  // The scales as plain arithmetic, since a call for each of 50,000 dots takes most of a frame.
  const [x0, y0] = [scales.x(0), scales.y(0)];
  const [xStep, yStep] = [scales.x(1) - x0, scales.y(1) - y0];
  const dots = [];
  for (const row of rows) {
    const x = x0 + xStep * xs[row];
    const y = y0 + yStep * ys[row];
    if (x >= area.left && x <= area.right && y >= area.top && y <= area.bottom)
      dots.push({ row, x, y });
  }
  return dots;
}

// Dots together cover about a fifth of the area, within the limits. Few matches stand out larger.
function dotRadii(dimmedCount, litCount, { left, right, top, bottom }, [smallest, largest]) {
  const covering = (count) => Math.sqrt((0.06 * (right - left) * (bottom - top)) / count);
  const radius = (count) => Math.min(Math.max(covering(count), smallest), largest);
  return { dimmed: radius(dimmedCount + litCount), lit: radius(litCount + dimmedCount / 4) };
}

function isInView(row) {
  const [x, y] = sharesOf(row);
  const reach = 0.48 / view.zoom.k;
  return Math.abs(x - view.zoom.x) <= reach && Math.abs(y - view.zoom.y) <= reach;
}

function centreOn(row) {
  setZoom(view.zoom.k, ...sharesOf(row));
}

// The dot that the reader is looking at: the open one, or else the match nearest to the centre.
function rowInFocus() {
  if (view.chosen !== null && isInView(view.chosen)) return view.chosen;
  let nearest = paintOrder[0];
  let least = Infinity;
  for (const row of view.lit.length ? view.lit : everyRow) {
    const [x, y] = sharesOf(row);
    const distance = (x - view.zoom.x) ** 2 + (y - view.zoom.y) ** 2;
    if (distance < least) [nearest, least] = [row, distance];
  }
  return nearest;
}

// The samples of one problem share its id.
const rowsWithId = (id) => (id === null ? [] : everyRow.filter((row) => mapData.ids[row] === id));

function viewAsAddress() {
  const id = view.chosen === null ? null : mapData.ids[view.chosen];
  const { k, x, y } = view.zoom;
  return {
    layer: view.layer.name,
    colour: view.column.name,
    only: view.only,
    search: view.query || null,
    problem: id,
    copy: Math.max(rowsWithId(id).indexOf(view.chosen), 0) || null,
    zoom: k === 1 ? null : [k, x, y].join("_"),
  };
}

// What the address does not say, or says wrongly, is as the page first opens.
function takeViewFrom(parts) {
  const named = (things, name) => things.find((thing) => thing.name === name);
  view.layer = named(mapData.layers, parts.get("layer")) ?? named(mapData.layers, mapData.start);
  view.column =
    named(mapData.columns, parts.get("colour")) ?? named(mapData.columns, mapData.colour);
  view.only = named(legendClasses(view.column), parts.get("only"))?.name ?? null;
  view.query = parts.get("search") ?? "";
  view.chosen = rowsWithId(parts.get("problem"))[Number(parts.get("copy"))] ?? null;
  const zoom = (parts.get("zoom") ?? "").split("_").map(Number);
  const isZoom = zoom.length === 3 && zoom.every(Number.isFinite);
  setZoom(...(isZoom ? zoom : [1, 0.5, 0.5]));
  narrow();
}
