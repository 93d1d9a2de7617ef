"use strict";
// Text with LaTeX in it. What cannot be typeset rightly is left as it was typed.

const ENVIRONMENTS =
  "(?:align|equation|gather|eqnarray|multline)\\*?|aligned|cases|array|[bpv]matrix";
// The tags of the forums from which many olympiad problems come. A lone [i] is left where a
// signature was cut off. After a letter, as in a[i], it is an index.
const FORUM_TAG =
  /\[\/?(?:list|hide|color|url|size|center|quote)(?:=[^\]\n]*)?\]|\[\*\]|(?<!\S)\[[ibu]\]\s*$/;
const FORUM_STYLE = /(?<!\w)\[(?<tag>[ibu])\](?<tagged>[^]{0,5000}?)\[\/\k<tag>\]/;
const MARKUP = new RegExp(
  [
    /\\(?<escaped>[$%])/.source,
    /\$\$(?<dollars>[^]{1,5000}?)\$\$/.source,
    /(?<!\\)\\\[(?<brackets>[^]{1,5000}?)\\\]/.source,
    `(?<environment>\\\\begin\\{(?<name>${ENVIRONMENTS})\\}[^]{1,5000}?\\\\end\\{\\k<name>\\})`,
    /\\\((?<parentheses>[^]{1,5000}?)\\\)/.source,
    /\$(?<dollar>(?:\\[^]|[^$\\]){1,2000})\$/.source,
    /\\(?<style>textbf|textit|emph|underline|mbox|text)\{(?<styled>(?:[^{}]|\{[^{}]*\}){0,2000})\}/
      .source,
    FORUM_STYLE.source,
    `(?<forum>${FORUM_TAG.source})`,
  ].join("|"),
  "g",
);
const FORMULAS = ["dollars", "brackets", "environment", "parentheses", "dollar"];
const COMMAND_OR_SYMBOL =
  /\\begin\{d?array\}\{[^}]*\}|\\(?:begin|end)\{[^}]*\}|\\(?:[a-z]+|[^])|([a-z\d])/gi;
const FORUM_SIGNS = { equal: "=", plus: "+", minus: "-" }; // in problems from the AoPS forums
const TAG_OF_STYLE = {
  textbf: "b",
  textit: "i",
  emph: "i",
  underline: "u",
  mbox: "span",
  text: "span",
};

// In "costs $5 and $10", or where an author has dropped one, two signs enclose no formula.
function isProse(inside, following) {
  const isMoney = /^\s?\.?\d/.test(inside) && /^\.?\d/.test(following);
  if (isMoney) return true;
  const hasWords = /\b[a-z]{2,}[.,?]?\s+[a-z]{2,}\b/.test(inside) && !inside.includes("\\");
  if (!hasWords) return false;
  // Products such as $ab cd = 1$ look like words, but they have a sign and even spacing.
  const isEvenlySpaced = /^\s/.test(inside) === /\s$/.test(inside);
  const hasLongWords = /\b[a-z]{3,}\b.*\b[a-z]{4,}\b|\b[a-z]{4,}\b.*\b[a-z]{3,}\b/.test(inside);
  return hasLongWords || !isEvenlySpaced || !/[=<>^_+]/.test(inside);
}

// The same mathematics in the part of LaTeX that KaTeX reads.
function forKatex(source) {
  return source
    .replace(/\\begin\{eqnarray\*?\}/g, "\\begin{darray}{rcl}")
    .replace(/\\end\{eqnarray\*?\}/g, "\\end{darray}")
    .replace(/\{multline\*?\}/g, "{gather*}")
    .replace(/\{(align|equation|gather)\}/g, "{$1*}") // KaTeX would number them across the page
    .replace(/\\mbox\b/g, "\\text")
    .replace(/\\(equal|plus|minus)\b(?:\{\})?/g, (_, name) => FORUM_SIGNS[name])
    .replace(/(?<!\\)%/g, "\\%"); // as a comment it would hide the rest of the formula
}

function formula(source, typed, displayMode) {
  const span = element("span");
  try {
    katex.render(forKatex(source), span, {
      displayMode,
      strict: "ignore",
      trust: (asked) => asked.command === "\\htmlClass" && asked.class === "marked",
      maxSize: 20,
    });
  } catch {
    span.textContent = typed;
  }
  return span;
}

const forumText = (tag) => (tag === "[*]" ? "• " : "");

function withoutForumTags(text) {
  return text
    .replace(new RegExp(FORUM_STYLE, "g"), "$<tagged>")
    .replace(new RegExp(FORUM_TAG, "g"), forumText);
}

function markedUp(typed, groups) {
  const { escaped, style, styled, tag, tagged, forum } = groups;
  const { dollars, brackets, environment, parentheses, dollar } = groups;
  if (escaped) return escaped;
  if (forum) return forumText(forum);
  if (tag) return typeset(element(tag), tagged);
  if (style) return typeset(element(TAG_OF_STYLE[style]), styled);
  const displayed = dollars ?? brackets ?? environment;
  return formula(displayed ?? parentheses ?? dollar, typed, displayed !== undefined);
}

// The part of `text` from `start` to `end`, with those of its characters marked that `marks` hold.
function withMarks(text, start, end, marks) {
  const nodes = [];
  let done = start;
  for (const mark of marks) {
    const [from, to] = [Math.max(mark[0], start), Math.min(mark[1], end)];
    if (from >= to) continue;
    const marked = text.slice(from, to);
    const visible = marked.trim() ? marked : marked.replaceAll("\n", "↵\n");
    nodes.push(text.slice(done, from), element("mark", {}, visible));
    done = to;
  }
  return [...nodes, text.slice(done, end)];
}

// What `match` of MARKUP stands for, with its marks. In a formula, marked digits and letters are
// highlighted one by one. Anything else that holds a mark is highlighted whole.
function markedUpWithMarks(match, marks) {
  const [typed, start, end] = [match[0], match.index, match.index + match[0].length];
  const own = marks.filter(([from, to]) => from < end && to > start);
  if (!own.length) return markedUp(typed, match.groups);
  const name = FORMULAS.find((each) => match.groups[each] !== undefined);
  if (name && !own.some(([from, to]) => from <= start && to >= end)) {
    const offset = start + typed.indexOf(match.groups[name]);
    const isMarked = (at) => own.some(([from, to]) => from <= offset + at && offset + at < to);
    const source = match.groups[name].replace(COMMAND_OR_SYMBOL, (piece, symbol, at) =>
      symbol && isMarked(at) ? `{\\htmlClass{marked}{${symbol}}}` : piece,
    );
    const made = markedUp(typed, { [name]: source });
    if (made.querySelector(".marked")) return made;
  }
  return element("mark", {}, markedUp(typed, match.groups));
}

// Fill `target` with `text`, its mathematics typeset. `marks` are ascending [start, end] ranges to
// highlight.
function typeset(target, text, marks = []) {
  const markup = new RegExp(MARKUP); // a copy, with a position of its own
  let done = 0;
  target.replaceChildren();
  for (let match = markup.exec(text); match; match = markup.exec(text)) {
    const end = markup.lastIndex;
    if (match.groups.dollar && isProse(match.groups.dollar, text.slice(end, end + 2))) {
      // After words that the two signs enclose tightly, the second sign opens nothing.
      const isPair = /^[a-z][^]*[a-z]$/.test(match.groups.dollar);
      markup.lastIndex = isPair ? end : match.index + 1;
      continue;
    }
    target.append(...withMarks(text, done, match.index, marks), markedUpWithMarks(match, marks));
    done = end;
  }
  target.append(...withMarks(text, done, text.length, marks));
  return target;
}

const mathematics = (text, marks) => typeset(element("div", { class: "math" }), text, marks);

// An answer is often LaTeX without dollar signs. But TeX would garble 2^10, and run words together.
function typesetAnswer(text) {
  const withoutText = text.replace(
    /\\(?:text|mbox|mathrm|operatorname|begin|end)\w*\s*\{[^{}]*\}/g,
    "",
  );
  const hasWords = /[A-Za-z][a-z]{2,}|\b(?:or|if|is|no)\b/.test(
    withoutText.replace(/\\[a-z]+/gi, " "),
  );
  const hasPlainPower = /[\^_](?:\d\d|[-(])/.test(text);
  const isLatex = /\\[a-z{]|[\^_]\{/i.test(text) && !/(?<!\\)\$|\\[([]/.test(text);
  if (!isLatex || hasWords || hasPlainPower) return mathematics(text);
  return element("div", { class: "math" }, formula(text, text, false));
}
