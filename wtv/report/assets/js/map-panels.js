"use strict";
// What stands beside the map: the legend, the list of matches and the open problem.

const CLASSES_AS_BUTTONS = 24;
const RESULTS_AT_A_TIME = 200;

function swatch(background, attributes = {}) {
  const made = element("i", attributes);
  made.style.background = background;
  return made;
}

function colourBar({ range: [low, high], log }) {
  const bar = swatch(`linear-gradient(to right, ${mapData.inks.scale.join()})`, { class: "scale" });
  const labels = [rounded(low), log ? `${rounded(high)} (log scale)` : rounded(high)];
  return [element("span", {}, labels[0]), bar, element("span", {}, labels[1])];
}

// A menu of the classes that have no button, so that any class can be shown alone.
function classMenu(classes, showOnly) {
  const menu = element("select", { "aria-label": "Show one class alone" });
  menu.append(new Option(`${counted(classes.length)} more classes…`));
  for (const each of classes) menu.append(new Option(classLabel(each, 40)));
  menu.addEventListener("change", () => showOnly(classes[menu.selectedIndex - 1].name));
  return menu;
}

function showLegend(showOnly) {
  const classes = legendClasses(view.column);
  const hasButton = ({ name }, index) =>
    index < CLASSES_AS_BUTTONS || name === view.only || name === NO_CLASS;
  const buttons = classes.filter(hasButton).map((each) => {
    const isAlone = each.name === view.only;
    const entry = button(
      () => showOnly(isAlone ? null : each.name),
      swatch(each.ink),
      classLabel(each, 40),
    );
    return fill(entry, { title: each.name, "aria-pressed": isAlone }, []);
  });
  const rest = classes.filter((each, index) => !hasButton(each, index));
  const legend = byId("legend");
  const hadFocus = legend.contains(document.activeElement);
  legend.replaceChildren(...(view.column.range ? colourBar(view.column) : []), ...buttons);
  if (rest.length) legend.append(classMenu(rest, showOnly));
  if (hadFocus)
    (legend.querySelector("[aria-pressed=true]") ?? buttons[0]).focus({ preventScroll: true });
}

// The list grows as it is scrolled, until it holds every match. It is one stop for the Tab key.
function listMoreResults(choose) {
  const list = byId("results");
  const listed = list.childElementCount;
  const rows = view.matches.slice(listed, listed + RESULTS_AT_A_TIME);
  const entries = rows.map((row) => button(() => choose(row), opening(row)));
  entries.forEach((entry, index) => (entry.tabIndex = listed + index ? -1 : 0));
  list.append(...entries);
}

// The arrow keys move through the list.
function stepThroughResults(event) {
  const { nextSibling, previousSibling } = event.target;
  const next = { ArrowDown: nextSibling, ArrowUp: previousSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  [event.target.tabIndex, next.tabIndex] = [-1, 0];
  next.focus();
}

function showResults(choose) {
  byId("matches").hidden = !isNarrowed();
  byId("found").textContent =
    `${counted(view.matches.length)} of ${counted(everyRow.length)} problems`;
  const saved = isNarrowed() ? `these ${counted(view.matches.length)}` : "coordinates";
  byId("save").textContent = `Save ${saved} (CSV)`;
  byId("results").replaceChildren();
  byId("results").scrollTop = 0;
  if (isNarrowed()) listMoreResults(choose);
}

function problemFacts(row) {
  const filled = mapData.columns.filter((column) => cellText(column, row) !== "");
  return factList(
    filled.map((column) => {
      const show = column.is_answer ? typesetAnswer : mathematics;
      return [column.name, show(cellText(column, row))];
    }),
  );
}

function showProblem(close) {
  const row = view.chosen;
  const detail = byId("detail");
  byId("hint").hidden = row !== null;
  detail.hidden = row === null;
  if (row === null) return;
  const id = mapData.ids[row];
  const texts = mapData.texts.filter(({ cells }) => cells[row]);
  const opener = dossiers.has(id)
    ? button(() => openDossier(id), "Open its variants and answers")
    : "";
  detail.replaceChildren(
    element("header", {}, element("h3", {}, `Problem ${id}`), button(close, "Close")),
    mathematics(mapData.problems[row]),
    element("div", { class: "tools opener" }, opener),
    problemFacts(row),
    ...texts.map(({ name, cells }) => folded([name], () => mathematics(cells[row]))),
    folded(["the problem as typed"], () => element("pre", {}, mapData.problems[row])),
  );
  detail.scrollTop = 0;
}
