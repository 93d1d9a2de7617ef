"use strict";
// The map as shown, for a paper, and the coordinates of every layer.

const PAPER_MAP = { height: 320, radii: [0.6, 2.8], mostClasses: 24, barHeight: 150 };

function paperDot({ x, y }, radius, inks) {
  const short = (number) => Number(number.toFixed(2));
  if (inks.length === 1)
    return svgElement("circle", { cx: short(x), cy: short(y), r: short(radius), fill: inks[0] });
  const rim = (slice) => {
    const angle = (2 * Math.PI * slice) / inks.length;
    return [short(x + radius * Math.cos(angle)), short(y + radius * Math.sin(angle))];
  };
  const arc = `A${short(radius)},${short(radius)} 0 0 1`;
  const slices = inks.map((ink, slice) =>
    svgElement("path", {
      d: `M${short(x)},${short(y)}L${rim(slice)}${arc} ${rim(slice + 1)}Z`,
      fill: ink,
    }),
  );
  return svgElement("g", {}, ...slices);
}

function paperDots(area) {
  const group = svgElement("g", { class: "dots" });
  const [dimmed, lit] = [visibleDots(view.dimmed, area), visibleDots(view.lit, area)];
  const radii = dotRadii(dimmed.length, lit.length, area, PAPER_MAP.radii);
  for (const dot of dimmed) group.append(paperDot(dot, radii.dimmed, [mapData.inks.dimmed]));
  for (const dot of lit) group.append(paperDot(dot, radii.lit, view.inks[dot.row]));
  return group;
}

// The classes of the coloured dots. `count` is among those alone, and `total` among all.
function litClasses() {
  const counts = new Map();
  for (const row of view.matches) {
    for (const name of classNames(view.column, row)) counts.set(name, (counts.get(name) ?? 0) + 1);
  }
  const classes = legendClasses(view.column).filter(({ name }) => counts.has(name));
  return classes.map((each) => ({ ...each, count: counts.get(each.name), total: each.count }));
}

function legendEntries() {
  const classes = litClasses();
  const entries = classes
    .slice(0, PAPER_MAP.mostClasses)
    .map((each) => ({ text: classLabel(each, 28), ink: each.ink }));
  const rest = classes.length - entries.length;
  if (rest) entries.push({ text: `and ${counted(rest)} more` });
  if (view.dimmed.length)
    entries.push({ text: `others (${counted(view.dimmed.length)})`, ink: mapData.inks.dimmed });
  return [{ text: shortened(view.column.name, 32) }, ...entries];
}

function paperColourBar(x, top) {
  const { scale } = mapData.inks;
  const {
    range: [low, high],
    log,
  } = view.column;
  const stops = scale.map((ink, step) =>
    svgElement("stop", { offset: step / (scale.length - 1), "stop-color": ink }),
  );
  const bar = svgElement(
    "g",
    { class: "legend" },
    svgElement("linearGradient", { id: "scale", x1: 0, x2: 0, y1: 1, y2: 0 }, ...stops),
    svgElement("rect", { x, y: top, width: 9, height: PAPER_MAP.barHeight, fill: "url(#scale)" }),
  );
  const between = log ? Math.sqrt(low * high) : (low + high) / 2;
  [high, Number(between.toPrecision(3)), low].forEach((number, step) => {
    bar.append(svgText(x + 13, top + (step * PAPER_MAP.barHeight) / 2 + 3, rounded(number)));
  });
  return bar;
}

function paperMap() {
  const entries = legendEntries();
  const legendWidth = 16 + Math.max(30, ...entries.map(({ text }) => textWidth(text)));
  const area = {
    left: 44,
    right: PAPER.width - legendWidth - 12,
    top: 8,
    bottom: PAPER_MAP.height - 28,
  };
  const chart = newChart(PAPER.width, PAPER_MAP.height);
  chart.append(
    paperDots(area),
    mapFrame(area, PAPER.fontSize),
    drawLegend(area.right + 12, 14, entries),
  );
  if (view.column.range)
    chart.append(paperColourBar(area.right + 12, 14 + entries.length * PAPER.lineHeight));
  return chart;
}

function paperCaption() {
  const sentences = [
    `${view.layer.title}.`,
    ...view.layer.findings,
    `Each dot is a problem, coloured by ${view.column.name}.`,
  ];
  if (view.column.log) sentences.push("The colour scale is logarithmic.");
  if (view.column.note) sentences.push(view.column.note);
  if (view.query.trim())
    sentences.push(`Only the problems that match “${view.query.trim()}” are coloured.`);
  if (view.zoom.k > 1) sentences.push("A part of the map is shown, enlarged.");
  if (view.only !== null) sentences.push("Only the problems of one class are coloured.");
  return sentences.join(" ");
}

function describeMap() {
  const name = [`map of layer ${view.layer.name} by ${view.column.name}`, view.only, view.query];
  return { name: name.filter(Boolean).join(" "), chart: paperMap(), caption: paperCaption() };
}

// The coloured dots alone, in every layer.
function saveCoordinates() {
  const { ids, columns, layers } = mapData;
  const cell = (column, row) =>
    column.classes ? csvText(cellText(column, row)) : (column.numbers[row] ?? "");
  const rows = view.matches.toSorted((a, b) => a - b);
  const labels = rows.map((row) => columns.map((column) => cell(column, row)).join());
  const exact = (number) => Number(number.toPrecision(9)); // nine digits hold any 32-bit number
  const blocks = layers.map((layer) => {
    const { xs, ys } = placesOf(layer);
    const line = (row, index) => [
      csvText(ids[row]),
      csvText(layer.name),
      exact(xs[row]),
      exact(ys[row]),
      labels[index],
    ];
    return rows.map((row, index) => `${line(row, index).join()}\n`).join("");
  });
  const header = ["id", "layer", "x", "y", ...columns.map(({ heading }) => heading)]
    .map(csvText)
    .join();
  const name = ["coordinates", view.only, view.query].join(" ");
  download(name, "csv", new Blob([`${header}\n`, ...blocks], { type: "text/csv" }));
}
