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
  if (String(parts) === String(readAddress())) return;
  history[step ? "pushState" : "replaceState"](null, "", `#${parts}`);
}

// Call `show` with the address now, and whenever the reader changes it.
function followAddress(show) {
  addEventListener("hashchange", () => show(readAddress()));
  show(readAddress());
}

// The focus goes along, so that the keyboard goes on from there.
function goToSection(id) {
  const section = byId(id);
  if (!section) return;
  section.scrollIntoView();
  fill(section, { tabindex: -1 }, []).focus({ preventScroll: true });
}

// A plain link to a section would replace the rest of the address.
for (const link of document.querySelectorAll("a[data-section]")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    writeAddress({ section: link.dataset.section }, { step: true });
    goToSection(link.dataset.section);
  });
}
addEventListener("load", () => followAddress((parts) => goToSection(parts.get("section"))));
