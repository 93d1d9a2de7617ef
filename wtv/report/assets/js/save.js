"use strict";
// Every chart saves as SVG and as PNG, with its caption.

const PNG_DOTS_A_POINT = 300 / 72; // 300 dots an inch
// PNG's pHYs chunk for that resolution: 11,811 dots a metre in both directions, and its checksum.
const PNG_RESOLUTION = Uint8Array.from(
  "00000009 70485973 00002e23 00002e23 01 78a53f76".match(/\w\w/g),
  (byte) => parseInt(byte, 16),
);
const PNG_HEADER_BYTES = 33;

function svgFile(sheet) {
  return new Blob([new XMLSerializer().serializeToString(sheet)], { type: "image/svg+xml" });
}

async function pngFile(sheet) {
  const { width, height } = sheet.viewBox.baseVal;
  const size = {
    width: Math.round(width * PNG_DOTS_A_POINT),
    height: Math.round(height * PNG_DOTS_A_POINT),
  };
  const image = new Image();
  image.src = URL.createObjectURL(svgFile(fill(sheet, size, [])));
  await image.decode();
  const canvas = element("canvas", size);
  canvas.getContext("2d").drawImage(image, 0, 0);
  URL.revokeObjectURL(image.src);
  const png = await new Promise((resolve) => canvas.toBlob(resolve));
  const parts = [png.slice(0, PNG_HEADER_BYTES), PNG_RESOLUTION, png.slice(PNG_HEADER_BYTES)];
  return new Blob(parts, { type: png.type });
}

// `describe` gives the `name`, `chart` (a new SVG element) and `caption` at the time of the click.
function saveButtons(describe) {
  async function save(ending, makeFile) {
    const { name, chart, caption } = describe();
    const sheet = withCaption(chart, `${caption} ${document.body.dataset.source}`);
    download(name, ending, await makeFile(sheet));
  }
  return [
    button(() => save("svg", svgFile), "Save SVG"),
    button(() => save("png", pngFile), "Save PNG"),
  ];
}

// The SVG that Matplotlib drew, which the page shows as a picture.
function chartOf(image) {
  const bytes = Uint8Array.from(atob(image.src.split(",")[1]), (character) =>
    character.charCodeAt(0),
  );
  return new DOMParser().parseFromString(new TextDecoder().decode(bytes), "image/svg+xml")
    .documentElement;
}

for (const figure of document.querySelectorAll("figure[data-caption]")) {
  const { name, caption } = figure.dataset;
  const buttons = saveButtons(() => ({
    name,
    caption,
    chart: chartOf(figure.querySelector("img")),
  }));
  figure.append(element("div", { class: "tools" }, ...buttons));
}
