"use strict";
// The map's controls. Each changes `view`, shows the change and notes it in the address.

const REACH = 16; // pixels from the pointer, within which a dot is meant
const PEEK = 200; // pixels of a tapped problem that come into view, if it lies below the map

const remember = () => writeAddress(viewAsAddress());
const rememberAsStep = () => writeAddress(viewAsAddress(), { step: true }); // which Back undoes
let chosenBeforeClick = null;
let focusBeforeChoice = null;

// Plain scrolling and one finger move the page. Ctrl + scroll, as a trackpad's pinch, zooms.
function isForTheMap(event) {
  if (event.type === "wheel") return event.ctrlKey || event.metaKey;
  if (event.type === "touchstart") return event.touches.length > 1;
  return !event.button;
}

// D3 would take one notch of a mouse's wheel, with Ctrl held, for a very wide pinch.
function wheelStep({ deltaY, deltaMode }) {
  const pixels = deltaMode ? 30 * deltaY : deltaY;
  return -Math.min(Math.max(pixels / 50, -0.5), 0.5);
}

const zoomer = d3.zoom().scaleExtent([1, MOST_ZOOM]).filter(isForTheMap).wheelDelta(wheelStep);
zoomer.clickDistance(4).duration(0).touchable(true);
zoomer.on("zoom", ({ transform, sourceEvent }) => {
  if (!sourceEvent) return; // `showZoom` only told D3 where the view is
  const { clientWidth: width, clientHeight: height } = canvas;
  setZoom(
    transform.k,
    transform.invertX(width / 2) / width,
    transform.invertY(height / 2) / height,
  );
  byId("tip").hidden = true;
  repaint();
});
zoomer.on("end", ({ sourceEvent }) => sourceEvent && remember());
d3.select(canvas).call(zoomer);

function showZoom() {
  const { clientWidth: width, clientHeight: height } = canvas;
  const { k, x, y } = view.zoom;
  const transform = d3.zoomIdentity
    .translate(width / 2, height / 2)
    .scale(k)
    .translate(-x * width, -y * height);
  zoomer.translateExtent([
    [0, 0],
    [width, height],
  ]);
  d3.select(canvas).call(zoomer.transform, transform);
  repaint();
}

// After a zoom by button, or a narrower choice, some match is still in view.
function keepMatchInView() {
  if (view.zoom.k > 1 && !view.lit.some(isInView)) centreOn(rowInFocus());
}

function zoomBy(factor) {
  const isOnChosen = view.chosen !== null && isInView(view.chosen);
  const centre = isOnChosen ? sharesOf(view.chosen) : [view.zoom.x, view.zoom.y];
  setZoom(view.zoom.k * factor, ...centre);
  keepMatchInView();
  showZoom();
  remember();
}

function showLayer() {
  byId("tip").hidden = true;
  byId("layer").value = mapData.layers.indexOf(view.layer);
  byId("layer").setAttribute("aria-valuetext", view.layer.name);
  byId("layer-name").textContent = view.layer.name;
  showCaption();
}

function showCaption() {
  const [main, ...others] = view.layer.findings;
  canvas.closest("section").querySelector(".finding").textContent = main;
  // The others stand below the map, where their changing length does not move the controls.
  byId("caption").textContent = [`${view.layer.title}.`, ...others, view.column.note]
    .join(" ")
    .trim();
}

// Every layer has another map, so a zoomed view follows the dot that it was on.
function changeLayer() {
  const followed = view.zoom.k > 1 ? rowInFocus() : null;
  view.layer = mapData.layers[byId("layer").value];
  if (followed !== null) centreOn(followed);
  showLayer();
  showZoom();
}

function changeChoice(changes) {
  const goesOnTyping = "query" in changes && view.query !== "";
  Object.assign(view, changes);
  narrow();
  keepMatchInView();
  if ("only" in changes) showLegend(showOnly);
  showCaption();
  showResults(chooseFromList);
  showZoom();
  writeAddress(viewAsAddress(), { step: !goesOnTyping });
}

const showOnly = (only) => changeChoice({ only });

// Open a problem beside the map, or close it with null.
function choose(row, note = rememberAsStep) {
  view.chosen = row;
  if (row !== null && !isInView(row)) centreOn(row);
  showProblem(closeProblem);
  showZoom();
  note();
}

// The reader goes along: on a phone the problem lies below the map, and a keyboard is far from it.
function chooseFromList(row) {
  focusBeforeChoice = document.activeElement;
  choose(row);
  byId("detail").focus({ preventScroll: true });
  byId("detail").scrollIntoView({ block: "nearest" });
}

function closeProblem() {
  choose(null);
  focusBeforeChoice?.focus();
  focusBeforeChoice = null;
}

// A double click zooms, so it takes back what its first click picked.
function clickOnMap(event) {
  if (event.detail > 1) return;
  chosenBeforeClick = view.chosen;
  const row = rowAt(event);
  if (row === null) return;
  choose(row);
  const { top } = byId("detail").getBoundingClientRect();
  if (top > innerHeight - PEEK) scrollBy(0, top - innerHeight + PEEK);
}

// The matching problem nearest to the pointer, if one lies within reach.
function rowAt({ offsetX, offsetY }) {
  let nearest = null;
  let least = REACH ** 2;
  for (const { row, x, y } of visibleDots(view.lit, canvasArea())) {
    const distance = (x - offsetX) ** 2 + (y - offsetY) ** 2;
    if (distance <= least) [nearest, least] = [row, distance];
  }
  return nearest;
}

// The opening of a problem beside the pointer, or nothing if `row` is null.
function showTip(event, row) {
  const tip = byId("tip");
  tip.hidden = row === null;
  if (row === null) return;
  tip.textContent = opening(row);
  const left = Math.min(event.offsetX + 14, canvas.clientWidth - tip.offsetWidth);
  tip.style.left = `${canvas.offsetLeft + left}px`;
  tip.style.top = `${canvas.offsetTop + event.offsetY + 16}px`;
}

function showAddress(parts) {
  takeViewFrom(parts);
  byId("colour").selectedIndex = mapData.columns.indexOf(view.column);
  byId("search").value = view.query;
  showLayer();
  showLegend(showOnly);
  showResults(chooseFromList);
  showProblem(closeProblem);
  showZoom();
}

// A browser sends these after a tap too, so a phone shows the tapped problem's opening in place.
canvas.addEventListener("mousemove", (event) =>
  showTip(event, event.buttons ? null : rowAt(event)),
);
canvas.addEventListener("mouseleave", () => (byId("tip").hidden = true));
canvas.addEventListener("click", clickOnMap);
// D3 stops this event, so it is caught on its way down.
canvas.parentNode.addEventListener("dblclick", () => choose(chosenBeforeClick, remember), true);
canvas.closest("section").addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && view.chosen !== null) closeProblem();
});
byId("results").addEventListener("keydown", stepThroughResults);
byId("layer").addEventListener("input", changeLayer);
byId("layer").addEventListener("change", rememberAsStep);
byId("colour").addEventListener("change", ({ target }) => {
  changeChoice({ column: mapData.columns[target.selectedIndex], only: null });
});
byId("search").addEventListener("input", ({ target }) => changeChoice({ query: target.value }));
byId("results").addEventListener("scroll", ({ target: list }) => {
  if (list.scrollHeight - list.scrollTop < 3 * list.clientHeight)
    listMoreResults(chooseFromList);
});
byId("zoom-in").addEventListener("click", () => zoomBy(2));
byId("zoom-out").addEventListener("click", () => zoomBy(0.5));
byId("reset").addEventListener("click", () => zoomBy(0));
byId("save").addEventListener("click", saveCoordinates);
byId("save").before(...saveButtons(describeMap));

byId("layer").max = mapData.layers.length - 1;
byId("layer").disabled = mapData.layers.length === 1;
byId("colour").append(...mapData.columns.map(({ name }) => new Option(name)));
followAddress(showAddress);
new ResizeObserver(showZoom).observe(canvas);
