"use strict";
// A problem, opened: its texts with their marks, the model's answers, and its curves.
// wtv/report/dossiers.py writes the data.

const dossierData = embedded("dossier-data");
const dossiers = new Map(dossierData.dossiers.map((dossier) => [dossier.id, dossier]));
const CURVES = { width: 252, height: 150, mostTicks: 6 }; // one column of a paper

// The first line is the widest, so that it still shows where another lies on it.
function drawLine({ values, ink }, isFirst, x, y) {
  const width = isFirst ? 2.6 : 1.1;
  const group = svgElement("g", { fill: ink });
  let path = "";
  values.forEach((value, index) => {
    if (value === null) return;
    path += `${path ? "L" : "M"}${x(index)},${y(value)}`;
    group.append(svgElement("circle", { cx: x(index), cy: y(value), r: 0.9 + width / 2 }));
  });
  group.append(svgElement("path", { d: path, fill: "none", stroke: ink, "stroke-width": width }));
  return group;
}

function curvesChart({ x: names, x_label, y_label, y_range, lines }) {
  const area = { left: 45, right: CURVES.width - 12, top: 6, bottom: CURVES.height - 28 };
  const last = names.length - 1;
  const x = d3.scaleLinear([0, last], [area.left + 5, area.right]);
  const y = d3.scaleLinear(paddedExtent(y_range), [area.bottom, area.top]).clamp(true);
  const step = Math.ceil(names.length / CURVES.mostTicks);
  const isNamed = (index) => index === last || (index % step === 0 && last - index >= step);
  const ticks = names
    .map((text, index) => ({ at: x(index), text }))
    .filter((_, index) => isNamed(index));
  const chart = newChart(CURVES.width, CURVES.height + PAPER.lineHeight * lines.length + 2);
  chart.append(
    drawAxes(area, { label: x_label, ticks }, numberAxis(y, y_label, 24), PAPER.fontSize),
    ...lines.map((line, index) => drawLine(line, index === 0, x, y)),
    drawLegend(
      area.left,
      CURVES.height + 8,
      lines.map(({ name, ink }) => ({ text: shortened(name, 50), ink })),
    ),
  );
  return chart;
}

function curvesFigure(id, curves) {
  const name = `${curves.title}, problem ${id}`;
  const buttons = saveButtons(() => ({
    name,
    chart: curvesChart(curves),
    caption: `${name}. ${curves.caption}`,
  }));
  return element(
    "figure",
    {},
    element("h3", {}, curves.title),
    curvesChart(curves),
    element("figcaption", {}, curves.caption),
    element("div", { class: "tools" }, ...buttons),
  );
}

function replyBlock({ text, outcome, final, reasoning }) {
  const summary = [element("span", { class: "outcome", "data-outcome": outcome }, outcome), " "];
  const without = outcome === "cut off" ? "at the token limit" : "no final answer";
  summary.push(final ? typesetAnswer(final) : without);
  return folded(summary, () => {
    const body = element("div", { class: "reply" }, mathematics(text));
    if (reasoning) body.prepend(folded(["reasoning"], () => mathematics(reasoning)));
    return body;
  });
}

function passageBlock({ name, text, marks, facts, reference, replies, folded: isFolded }) {
  const below = [...facts];
  if (reference) below.push(["reference", typesetAnswer(reference)]);
  if (replies.length) below.push(["the model", element("div", {}, ...replies.map(replyBlock))]);
  const heading = element("h3", {}, name);
  const body = () => element("div", {}, mathematics(text, marks), factList(below));
  const content = isFolded ? [folded([heading], body)] : [heading, body()];
  return element("article", { class: "passage" }, ...content);
}

function showDossier(id) {
  const dialog = byId("dossier");
  const dossier = dossiers.get(id);
  if (!dossier) {
    dialog.close();
    return;
  }
  const curves = dossier.curves.map((each) => curvesFigure(id, each));
  byId("dossier-title").textContent = `Problem ${id}`;
  byId("dossier-body").replaceChildren(
    element("p", { class: "lead" }, dossier.lead),
    ...dossier.findings.map((finding) => element("p", {}, finding)),
    ...dossier.passages.map(passageBlock),
    element("div", { class: "curves" }, ...curves),
    factList(dossier.facts),
  );
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

// Back closes what this opens.
function openDossier(id) {
  writeAddress({ open: id }, { step: true });
  showDossier(id);
}

// A whole row opens its problem, unless the reader is selecting some of its text.
for (const opener of document.querySelectorAll("button[data-open]")) {
  opener.closest("tr").addEventListener("click", ({ target }) => {
    if (target === opener || getSelection().isCollapsed) openDossier(opener.dataset.open);
  });
}
byId("dossier-close").addEventListener("click", () => byId("dossier").close());
byId("dossier").addEventListener("close", () => {
  if (readAddress().has("open")) writeAddress({ open: null });
});
followAddress((parts) => showDossier(parts.get("open")));
