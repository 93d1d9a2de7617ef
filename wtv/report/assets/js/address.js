"use strict";
// The view lives in the address after the #, so that a link, a reload and Back all restore it.

function readAddress() {
  return new URLSearchParams(location.hash.slice(1));
}

// Set some parts of the address, and remove those that are null. Back undoes a `step`.
function writeAddress(changes, { step = false } = {}) {
  const parts = readAddress();
  for (const [name, value] of Object.entries({ section: null, ...changes })) {
    if (value === null) parts.delete(name);
    else parts.set(name, value);
  }
  history[step ? "pushState" : "replaceState"](null, "", `#${parts}`);
}

// Call `show` with the address now, and whenever the reader changes it.
function followAddress(show) {
  addEventListener("hashchange", () => show(readAddress()));
  show(readAddress());
}

// A plain link to a section would replace the rest of the address.
for (const link of document.querySelectorAll("a[data-section]")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    writeAddress({ section: link.dataset.section }, { step: true });
    byId(link.dataset.section).scrollIntoView();
  });
}
addEventListener("load", () =>
  followAddress((parts) => byId(parts.get("section"))?.scrollIntoView()),
);
