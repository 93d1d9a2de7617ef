"use strict";
// Long tables: a filter, more rows on request, and typesetting only as far as they are read.

const ROWS_AT_A_TIME = 20;

const cellWatcher = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (!isIntersecting) continue;
      cellWatcher.unobserve(target);
      typeset(target, target.textContent);
    }
  },
  { rootMargin: "100% 0px" },
);

function addPaging(box) {
  const rows = [...box.querySelectorAll("tbody tr")];
  const texts = rows.map((row) =>
    [...row.cells]
      .map((cell) => cell.textContent)
      .join(" ")
      .toLowerCase(),
  );
  const filter = element("input", {
    type: "search",
    placeholder: "Filter the rows",
    "aria-label": "Filter the rows",
  });
  const count = element("span", { class: "quiet" });
  const more = button(() => show(shown * 3), "Show more");
  let shown = ROWS_AT_A_TIME;

  function show(most) {
    const words = filter.value.toLowerCase().split(/\s+/);
    let matching = 0;
    rows.forEach((row, index) => {
      const matches = words.every((word) => texts[index].includes(word));
      if (matches) matching += 1;
      row.hidden = !matches || matching > most;
    });
    shown = Math.min(most, matching);
    count.textContent = `${counted(shown)} of ${counted(matching)} rows`;
    more.hidden = shown === matching;
  }

  filter.addEventListener("input", () => show(ROWS_AT_A_TIME));
  box.before(element("div", { class: "tools" }, filter));
  box.after(element("div", { class: "tools" }, count, more));
  show(ROWS_AT_A_TIME);
}

document.querySelectorAll(".table.paged").forEach(addPaging);
document.querySelectorAll("td.math").forEach((cell) => cellWatcher.observe(cell));
