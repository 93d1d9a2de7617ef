"use strict";
// Every table saves as CSV. Long ones get a filter and more rows on request, and are typeset only
// as far as they are read.

const ROWS_AT_A_TIME = 20;

const cellWatcher = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (!isIntersecting) continue;
      cellWatcher.unobserve(target);
      typeset(target, target.textContent, JSON.parse(target.dataset.marks ?? "[]"));
    }
  },
  { rootMargin: "100% 0px" },
);

// Whether a row, given as its values, holds all the words of `query`. The heading of a true/false
// column, with or without "not" before it, asks for that column's value instead.
function rowTest(query, headings) {
  let rest = ` ${query.toLowerCase().replace(/\s+/g, " ")} `;
  const flags = [];
  for (const heading of headings.filter((each) => each.matches(".flag"))) {
    for (const [start, value] of Object.entries({ " not ": "False", " ": "True" })) {
      const phrase = `${start}${heading.textContent.toLowerCase()} `;
      if (rest.includes(phrase)) flags.push([heading.cellIndex, value]);
      rest = rest.replace(phrase, " ");
    }
  }
  const words = rest.split(" ");
  return ({ values, text }) =>
    flags.every(([index, value]) => values[index] === value) &&
    words.every((word) => text.includes(word));
}

function saveTable(box, query, headings, rows) {
  const title = box.closest("details")?.querySelector("summary").textContent;
  const name = [box.closest("section").querySelector("h2").textContent, title, query].join(" ");
  const cell = (value, index) => (headings[index].matches(".number") ? value : csvText(value));
  const header = headings.map((heading) => csvText(heading.dataset.value));
  const lines = [header, ...rows.map(({ values }) => values.map(cell))];
  download(name, "csv", new Blob([lines.join("\n"), "\n"], { type: "text/csv" }));
}

function addTools(box, number) {
  const headings = [...box.querySelectorAll("th")];
  const rows = [...box.querySelectorAll("tbody tr")].map((row) => {
    const values = [...row.cells].map((cell) => cell.dataset.value ?? cell.textContent);
    return { row, values, text: `${row.textContent} ${values.join(" ")}`.toLowerCase() };
  });
  const label = "Filter the rows";
  const filter = element("input", { type: "search", placeholder: label, "aria-label": label });
  const count = element("span", { class: "quiet" });
  const more = button(() => show(shown * 3), "Show more");
  const save = button(() => saveTable(box, filter.value, headings, matching), "Save CSV");
  let [shown, matching] = [0, rows];

  function show(most) {
    matching = rows.filter(rowTest(filter.value, headings));
    shown = Math.min(most, matching.length);
    const visible = new Set(matching.slice(0, shown));
    for (const each of rows) each.row.hidden = !visible.has(each);
    count.textContent = `${counted(shown)} of ${counted(matching.length)} rows`;
    more.hidden = shown === matching.length;
  }

  if (!box.matches(".paged")) return box.after(element("div", { class: "tools" }, save));
  box.before(element("div", { class: "tools" }, filter));
  box.after(element("div", { class: "tools" }, count, more, save));
  const key = `filter${number}`;
  filter.addEventListener("input", () => {
    writeAddress({ [key]: filter.value || null });
    show(ROWS_AT_A_TIME);
  });
  followAddress((parts) => {
    const query = parts.get(key) ?? "";
    if (shown && query === filter.value) return; // the rows that the reader asked for stay
    filter.value = query;
    if (query) box.closest("details")?.setAttribute("open", "");
    show(ROWS_AT_A_TIME);
  });
}

document.querySelectorAll(".table").forEach(addTools);
document.querySelectorAll("td.math").forEach((cell) => cellWatcher.observe(cell));
