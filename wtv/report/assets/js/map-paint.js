"use strict";
// The map on the screen. Dots are written straight into the canvas's pixels: filling 50,000
// circles one by one takes a browser several frames.

const SCREEN = { fontSize: 12, radii: [1.3, 5.5], mostPixelRatio: 2 };
const canvas = byId("map");
const channels = new Map();
let picture = null;
let isPaintDue = false;

function channelsOf(ink) {
  if (!channels.has(ink)) channels.set(ink, [1, 3, 5].map((at) => parseInt(ink.slice(at, at + 2), 16)));
  return channels.get(ink);
}

// The pixels of a dot around its centre: how much of each it covers, and how far round each lies.
function stampOf(radius) {
  const reach = Math.ceil(radius);
  const pixels = [];
  for (let down = -reach; down <= reach; down++) {
    for (let across = -reach; across <= reach; across++) {
      const cover = Math.min(radius + 0.5 - Math.hypot(across, down), 1);
      const turn = (Math.atan2(down, across) / (2 * Math.PI) + 1) % 1;
      if (cover > 0.1) pixels.push({ across, down, cover, turn });
    }
  }
  return pixels;
}

// A problem with several classes is a pie of their colours.
function stampDots(dots, radius, inksOfRow) {
  const { data, width, height } = picture;
  const stamp = stampOf(radius);
  for (const dot of dots) {
    const colours = inksOfRow(dot.row).map(channelsOf);
    const [centreX, centreY] = [Math.floor(dot.x), Math.floor(dot.y)];
    for (const { across, down, cover, turn } of stamp) {
      const x = centreX + across;
      const y = centreY + down;
      if (x < 0 || x >= width || y < 0 || y >= height) continue;
      const colour = colours[Math.floor(turn * colours.length)];
      const at = 4 * (y * width + x);
      data[at] += (colour[0] - data[at]) * cover;
      data[at + 1] += (colour[1] - data[at + 1]) * cover;
      data[at + 2] += (colour[2] - data[at + 2]) * cover;
    }
  }
}

// The canvas's own area, in CSS pixels times `ratio`.
function canvasArea(ratio = 1) {
  const [right, bottom] = [canvas.clientWidth, canvas.clientHeight].map((size) => Math.round(size * ratio));
  return { left: 0, top: 0, right, bottom };
}

function paintDots() {
  const ratio = Math.min(devicePixelRatio, SCREEN.mostPixelRatio);
  const area = canvasArea(ratio);
  if (picture?.width !== area.right || picture?.height !== area.bottom) {
    picture = new ImageData(area.right, area.bottom);
    canvas.width = area.right;
    canvas.height = area.bottom;
  }
  picture.data.fill(255);
  const [dimmed, lit] = [visibleDots(view.dimmed, area), visibleDots(view.lit, area)];
  const radii = dotRadii(dimmed.length, lit.length, area, SCREEN.radii.map((radius) => radius * ratio));
  stampDots(dimmed, radii.dimmed, () => [mapData.inks.dimmed]);
  stampDots(lit, radii.lit, (row) => view.inks[row]);
  canvas.getContext("2d").putImageData(picture, 0, 0);
}

// The axes along `area`, and a ring around the open problem.
function mapFrame(area, fontSize) {
  const { x, y } = scalesFor(area);
  const [xLabel, yLabel] = view.layer.axes;
  const frame = drawAxes(area, numberAxis(x, xLabel, 7 * fontSize), numberAxis(y, yLabel, 5 * fontSize), fontSize);
  for (const dot of visibleDots(view.chosen === null ? [] : [view.chosen], area)) {
    const look = { fill: "none", stroke: "black", "stroke-width": fontSize / 6 };
    frame.append(svgElement("circle", { class: "ring", cx: dot.x, cy: dot.y, r: 0.75 * fontSize, ...look }));
  }
  return frame;
}

function paintMap() {
  isPaintDue = false;
  if (!canvas.clientWidth || !canvas.clientHeight) return;
  paintDots();
  const { offsetLeft: left, offsetTop: top, clientWidth, clientHeight } = canvas;
  const area = { left, top, right: left + clientWidth, bottom: top + clientHeight };
  byId("axes").replaceChildren(mapFrame(area, SCREEN.fontSize));
}

// Paint once before the next frame, however many events come first.
function repaint() {
  if (!isPaintDue) requestAnimationFrame(paintMap);
  isPaintDue = true;
}
