"use strict";
// Text with LaTeX in it becomes text nodes and KaTeX's own elements. Nothing is parsed as HTML.

const FORMULA = new RegExp(
  [
    /\\\$/, // an escaped dollar sign
    /\$\$([^]{1,5000}?)\$\$/,
    /\\\[([^]{1,5000}?)\\\]/,
    /(\\begin\{((?:align|equation|gather)\*?)\}[^]{1,5000}?\\end\{\4\})/,
    /\\\(([^]{1,5000}?)\\\)/,
    /\$((?:\\[^]|[^$\\]){1,2000})\$/,
  ].map((part) => part.source).join("|"),
  "g",
);

// In "costs $5 and $10", or where an author has dropped one, two signs enclose no formula.
function isProse(inside, following) {
  const money = /^\s?\.?\d/.test(inside) && /^\.?\d/.test(following);
  const words = /\b[a-z]{2,}[.,?]?\s+[a-z]{2,}\b/.test(inside) && !inside.includes("\\");
  return money || words;
}

function formula(source, typed, displayMode) {
  const span = document.createElement("span");
  try {
    katex.render(source, span, { displayMode, strict: "ignore", trust: false, maxSize: 20 });
  } catch {
    span.textContent = typed;
  }
  return span;
}

function typeset(element, text) {
  element.replaceChildren();
  let done = 0;
  FORMULA.lastIndex = 0;
  for (let match; (match = FORMULA.exec(text)); ) {
    const [typed, dollars, brackets, environment, , parentheses, dollar] = match;
    const end = match.index + typed.length;
    if (dollar && isProse(dollar, text.slice(end, end + 2))) {
      FORMULA.lastIndex = match.index + 1;
      continue;
    }
    const display = dollars ?? brackets ?? environment;
    const source = display ?? parentheses ?? dollar;
    element.append(text.slice(done, match.index), source ? formula(source, typed, !!display) : "$");
    done = end;
  }
  element.append(text.slice(done));
  return element;
}

// A long table is typeset only as far as it is read.
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    watcher.unobserve(target);
    typeset(target, target.textContent);
  }
}, { rootMargin: "100% 0px" });
document.querySelectorAll("td.math").forEach((cell) => watcher.observe(cell));
