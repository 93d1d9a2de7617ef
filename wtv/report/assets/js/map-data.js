"use strict";
// The map's data, which wtv/report/explorer.py writes, and what follows from it for a view.

const mapData = embedded("data");
const everyRow = mapData.ids.map((_, row) => row);
const NO_CLASS = ""; // stands for the problems without a value

// A fixed scramble, so that a file sorted by class does not paint one class over the rest.
const scrambled = (row) => Math.imul(row + 1, 2654435761) >>> 0;
const paintOrder = everyRow.toSorted((a, b) => scrambled(a) - scrambled(b));

// A layer's coordinates, and the ranges that show them all. They are decoded on first use.
function placesOf(layer) {
  if (!layer.places) {
    const text = atob(layer.xy);
    const bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    const numbers = new Float32Array(bytes.buffer);
    const xs = numbers.subarray(0, everyRow.length);
    const ys = numbers.subarray(everyRow.length);
    layer.places = { xs, ys, xRange: paddedExtent(xs), yRange: paddedExtent(ys) };
  }
  return layer.places;
}

// A column has `numbers`, or else `classes` and for each problem the `codes` of its own.
function cellText(column, row) {
  if (column.classes) return column.codes[row].map((code) => column.classes[code].name).join("; ");
  return column.numbers[row] === null ? "" : rounded(column.numbers[row]);
}

function classNames(column, row) {
  if (!column.classes) return column.numbers[row] === null ? [NO_CLASS] : [];
  const names = column.codes[row].map((code) => column.classes[code].name);
  return names.length ? names : [NO_CLASS];
}

// A column's classes with their `name`, `ink` and `count`, and last the problems without a value.
function legendClasses(column) {
  const none = { name: NO_CLASS, ink: mapData.inks.none, count: column.missing };
  return [...(column.classes ?? []), ...(column.missing ? [none] : [])];
}

function classLabel({ name, count, total = count }, most) {
  const size = count < total ? `${counted(count)} of ${counted(total)}` : counted(count);
  return `${name === NO_CLASS ? "no value" : shortened(name, most)} (${size})`;
}

// Where a number lies on its column's colour scale, from 0 to 1.
function shareOfScale({ range: [low, high], log }, number) {
  const warp = log ? Math.log : (value) => value;
  return high > low ? (warp(number) - warp(low)) / (warp(high) - warp(low)) : 0;
}

// Each problem's colours: several, if it has several classes.
function inksOf(column) {
  const { scale, none } = mapData.inks;
  if (column.classes) {
    const alone = column.classes.map(({ ink }) => [ink]); // shared lists are quicker to paint from
    const inks = (codes) =>
      codes.length === 1 ? alone[codes[0]] : codes.flatMap((code) => alone[code]);
    return column.codes.map((codes) => (codes.length ? inks(codes) : [none]));
  }
  const steps = scale.map((ink) => [ink]);
  const step = (number) =>
    Math.min(Math.floor(shareOfScale(column, number) * scale.length), scale.length - 1);
  return column.numbers.map((number) => (number === null ? [none] : steps[step(number)]));
}

let searchTexts = null;

// The rows that hold all the words of `query` or have it as their id, and have the class `only`.
function matchingRows(query, column, only) {
  const inClass =
    only === null ? everyRow : everyRow.filter((row) => classNames(column, row).includes(only));
  const wanted = query.trim().toLowerCase();
  if (!wanted) return inClass;
  const withClasses = mapData.columns.filter(({ classes }) => classes);
  // A true value is found by its column's name too.
  const found = (column, text) => (/^true$/i.test(text) ? `${text} ${column.name}` : text);
  searchTexts ??= everyRow.map((row) =>
    [mapData.problems[row], ...withClasses.map((each) => found(each, cellText(each, row)))]
      .join("\n")
      .toLowerCase(),
  );
  const words = wanted.split(/\s+/);
  const isNamed = (row) => mapData.ids[row].toLowerCase() === wanted;
  const holdsWords = (row) => words.every((word) => searchTexts[row].includes(word));
  return [...inClass.filter(isNamed), ...inClass.filter((row) => holdsWords(row) && !isNamed(row))];
}

function opening(row) {
  return `${mapData.ids[row]}: ${shortened(withoutForumTags(mapData.problems[row]), 140)}`;
}
