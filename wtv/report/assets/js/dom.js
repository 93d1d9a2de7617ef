"use strict";
// What every script uses. Users' text only ever becomes text nodes; nothing is parsed as HTML.

const byId = (id) => document.getElementById(id);

// The data that wtv/report/page.py wrote into the element with this id.
const embedded = (id) => JSON.parse(byId(id).textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svgElement(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function button(action, ...children) {
  const made = element("button", { type: "button" }, ...children);
  made.addEventListener("click", action);
  return made;
}

// A folded block. Its body is made when it is first opened: typesetting a long text takes time.
function folded(summary, makeBody) {
  const made = element("details", {}, element("summary", {}, ...summary));
  made.addEventListener("toggle", () => made.append(makeBody()), { once: true });
  return made;
}

// `facts` is a list of [name, value].
function factList(facts) {
  const items = facts.map(([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value)),
  );
  return element("dl", { class: "facts" }, ...items);
}

const counted = (number) => number.toLocaleString("en");

function rounded(number) {
  return String(Number.isInteger(number) ? number : Number(number.toPrecision(4)));
}

function shortened(text, most) {
  const characters = [...text.slice(0, 4 * most).replace(/\s+/g, " ")];
  return characters.length <= most
    ? characters.join("")
    : `${characters.slice(0, most - 1).join("")}…`;
}

// The least and the greatest of the numbers, without the nulls.
function extent(numbers) {
  let low = Infinity;
  let high = -Infinity;
  for (const number of numbers) {
    if (number === null) continue;
    low = Math.min(low, number);
    high = Math.max(high, number);
  }
  return [low, high];
}

// The extent with a margin, and with some width even where all numbers are equal.
function paddedExtent(numbers) {
  const [low, high] = extent(numbers);
  if (low > high) return [0, 1];
  const margin = 0.04 * (high - low) || 1;
  return [low - margin, high + margin];
}

// An apostrophe keeps a spreadsheet from running a text as a formula, as in wtv/io/export.py.
function csvText(text) {
  const isFormula = /^'*\s*(?:[=@]|[-+](?!\d*\.?\d+(?:[eE][-+]?\d+)?$))/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

// The file is named after the page and the thing saved, so that two pages' files stay apart.
function download(name, ending, blob) {
  const words = (text) => (text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? []).join("-");
  const stem = [document.title, name].map((text) => words(text).slice(0, 80)).join("_");
  const link = element("a", { href: URL.createObjectURL(blob), download: `${stem}.${ending}` });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
