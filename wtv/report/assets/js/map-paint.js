"use strict";
// The map on the screen. Dots are written straight into the canvas's pixels: filling 50,000
// circles one by one takes a browser several frames.

const SCREEN = { fontSize: 12, radii: [1.3, 5.5], mostPixelRatio: 2 };
const BORDER = 12; // pixels around the picture, so that no dot reaches past its edge
const canvas = byId("map");
const inkNumbers = new Map();
let picture = null;
let isPaintDue = false;

// A colour such as "#0072B2" as one number.
function numberOf(ink) {
  if (!inkNumbers.has(ink)) inkNumbers.set(ink, parseInt(ink.slice(1), 16));
  return inkNumbers.get(ink);
}

// The pixels of a dot. `offset` leads from its centre to a pixel's bytes, `cover` is how much of
// the pixel the dot covers, in 256ths, and `turn` how far round the dot it lies, from 0 to 1.
function stampOf(radius) {
  const reach = Math.ceil(radius);
  const pixels = [];
  for (let down = -reach; down <= reach; down++) {
    for (let across = -reach; across <= reach; across++) {
      const cover = Math.round(256 * Math.min(radius + 0.5 - Math.hypot(across, down), 1));
      const turn = (Math.atan2(down, across) / (2 * Math.PI) + 1) % 1;
      if (cover > 32) pixels.push({ offset: 4 * (down * picture.width + across), cover, turn });
    }
  }
  return pixels;
}

// A problem with several classes is a pie of their colours.
function stampDots(dots, radius, inksOfRow) {
  const bytes = new Uint8Array(picture.data.buffer); // unlike the picture's own, these do not round
  const { width } = picture;
  const stamp = stampOf(radius);
  for (const { row, x, y } of dots) {
    const inks = inksOfRow(row);
    const centre = 4 * ((Math.floor(y) + BORDER) * width + Math.floor(x) + BORDER);
    let colour = numberOf(inks[0]);
    for (let index = 0; index < stamp.length; index++) {
      const { offset, cover, turn } = stamp[index];
      if (inks.length > 1) colour = numberOf(inks[Math.floor(turn * inks.length)]);
      const at = centre + offset;
      bytes[at] += (((colour >> 16) - bytes[at]) * cover) >> 8;
      bytes[at + 1] += ((((colour >> 8) & 255) - bytes[at + 1]) * cover) >> 8;
      bytes[at + 2] += (((colour & 255) - bytes[at + 2]) * cover) >> 8;
    }
  }
}

// The canvas's own area, in CSS pixels times `ratio`.
function canvasArea(ratio = 1) {
  const [right, bottom] = [canvas.clientWidth, canvas.clientHeight].map((size) =>
    Math.round(size * ratio),
  );
  return { left: 0, top: 0, right, bottom };
}

function paintDots() {
  const ratio = Math.min(devicePixelRatio, SCREEN.mostPixelRatio);
  const area = canvasArea(ratio);
  if (!picture || canvas.width !== area.right || canvas.height !== area.bottom) {
    picture = new ImageData(area.right + 2 * BORDER, area.bottom + 2 * BORDER);
    canvas.width = area.right;
    canvas.height = area.bottom;
  }
  picture.data.fill(255);
  const [dimmed, lit] = [visibleDots(view.dimmed, area), visibleDots(view.lit, area)];
  const radii = dotRadii(
    dimmed.length,
    lit.length,
    area,
    SCREEN.radii.map((radius) => radius * ratio),
  );
  const dimmedInks = [mapData.inks.dimmed];
  stampDots(dimmed, radii.dimmed, () => dimmedInks);
  stampDots(lit, radii.lit, (row) => view.inks[row]);
  canvas.getContext("2d").putImageData(picture, -BORDER, -BORDER);
}

function mapFrame(area, fontSize) {
  const { x, y } = scalesFor(area);
  const [xLabel, yLabel] = view.layer.axes;
  return drawAxes(
    area,
    numberAxis(x, xLabel, 7 * fontSize),
    numberAxis(y, yLabel, 5 * fontSize),
    fontSize,
  );
}

// Around the open problem, if it is in view. It is the reader's, and no part of a saved map.
function rings(area) {
  const look = { class: "ring", r: 9, fill: "none", stroke: "black", "stroke-width": 2 };
  const dots = visibleDots(view.chosen === null ? [] : [view.chosen], area);
  return dots.map(({ x, y }) => svgElement("circle", { cx: x, cy: y, ...look }));
}

function paintMap() {
  isPaintDue = false;
  if (!canvas.clientWidth || !canvas.clientHeight) return;
  paintDots();
  const { offsetLeft: left, offsetTop: top, clientWidth, clientHeight } = canvas;
  const area = { left, top, right: left + clientWidth, bottom: top + clientHeight };
  byId("axes").replaceChildren(mapFrame(area, SCREEN.fontSize), ...rings(area));
}

// Paint once before the next frame, however many events come first.
function repaint() {
  if (!isPaintDue) requestAnimationFrame(paintMap);
  isPaintDue = true;
}
