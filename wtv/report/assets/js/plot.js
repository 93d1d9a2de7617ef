"use strict";
// Axes, legends and captions as SVG, for the charts that the page draws itself.
// A saved chart is measured in points, with text of the same size as in wtv's other figures.

const FONT = "Helvetica, Arial, sans-serif";
const PAPER = { width: 504, fontSize: 8, lineHeight: 11 }; // 7 inches wide
const ruler = element("canvas").getContext("2d");

function textWidth(text, fontSize = PAPER.fontSize) {
  ruler.font = `100px ${FONT}`; // small sizes are measured with rounding
  return (ruler.measureText(text).width * fontSize) / 100;
}

function svgText(x, y, text, attributes = {}) {
  const legal = text.toWellFormed().replace(/[\x00-\x1f\ufffe\uffff]/g, " "); // XML has no others
  return svgElement("text", { x, y, ...attributes }, legal);
}

function svgLine(x1, y1, x2, y2) {
  return svgElement("line", { x1, y1, x2, y2, stroke: "black", "stroke-width": 0.7 });
}

function newChart(width, height) {
  const viewBox = `0 0 ${width} ${height}`;
  return svgElement("svg", { viewBox, "font-family": FONT, "font-size": PAPER.fontSize });
}

// An axis for `drawAxes`: the ticks of a D3 scale, about one in each `room` of its range.
function numberAxis(scale, label, room) {
  const [from, to] = scale.range();
  const count = Math.max(2, Math.abs(to - from) / room);
  const isLarge = Math.max(...scale.domain().map(Math.abs)) >= 10_000;
  const format = scale.tickFormat(count, isLarge ? "~s" : ",f"); // 20k fits beside an axis
  const tick = (value) => ({ at: scale(value), text: value === 0 ? "0" : format(value) });
  return { label, ticks: scale.ticks(count).map(tick) };
}

// Two axes along `area`, which has `left`, `right`, `top` and `bottom`.
function drawAxes(area, xAxis, yAxis, fontSize) {
  const { left, right, top, bottom } = area;
  const tick = 0.4 * fontSize;
  const centred = { "text-anchor": "middle" };
  const group = svgElement("g", { "font-size": fontSize });
  group.append(svgLine(left, bottom, right, bottom), svgLine(left, top, left, bottom));
  for (const { at, text } of xAxis.ticks) {
    group.append(
      svgLine(at, bottom, at, bottom + tick),
      svgText(at, bottom + 1.5 * fontSize, text, centred),
    );
  }
  for (const { at, text } of yAxis.ticks) {
    const label = svgText(left - 1.6 * tick, at + 0.35 * fontSize, text, { "text-anchor": "end" });
    group.append(svgLine(left - tick, at, left, at), label);
  }
  const upright = `translate(${fontSize} ${(top + bottom) / 2}) rotate(-90)`;
  group.append(
    svgText((left + right) / 2, bottom + 3 * fontSize, xAxis.label, centred),
    svgText(0, 0, yAxis.label, { ...centred, transform: upright }),
  );
  return group;
}

// One line for each of `entries`, which have a `text` and, unless they are headings, an `ink`.
function drawLegend(x, y, entries) {
  const group = svgElement("g", { class: "legend" });
  entries.forEach(({ text, ink }, line) => {
    const baseline = y + line * PAPER.lineHeight;
    if (ink)
      group.append(svgElement("circle", { cx: x + 3, cy: baseline - 2.7, r: 2.8, fill: ink }));
    group.append(svgText(ink ? x + 10 : x, baseline, text));
  });
  return group;
}

// SVG does not break lines by itself.
function wrapped(text, width) {
  const lines = [""];
  for (const { segment } of new Intl.Segmenter("en", { granularity: "word" }).segment(text)) {
    const mayBreak = /^[\p{L}\p{N}]/u.test(segment) && /[\s/\-\P{ASCII}]$/u.test(lines.at(-1));
    if (mayBreak && textWidth(lines.at(-1) + segment) > width) lines.push("");
    lines[lines.length - 1] += segment;
  }
  return lines;
}

// A whole SVG document: the chart on white, with its caption below.
function withCaption(chart, caption) {
  const [, , width, height] = chart.getAttribute("viewBox").split(" ").map(Number);
  const lines = wrapped(caption, 0.94 * width); // another program may pick a wider font
  const total = height + PAPER.lineHeight * (lines.length + 1);
  const sheet = fill(newChart(width, total), { width: `${width}pt`, height: `${total}pt` }, [
    svgElement("rect", { width, height: total, fill: "white" }),
    fill(chart, { width, height }, []),
  ]);
  const texts = lines.map((line, index) =>
    svgText(4, height + PAPER.lineHeight * (index + 1.3), line),
  );
  sheet.append(svgElement("g", { class: "caption" }, ...texts));
  return sheet;
}
