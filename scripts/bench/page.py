"""How fluid the report's map is: `python -m scripts.bench.page [REPORT.html ...]`.

Without a report it writes one of 50,000 problems and 34 layers. Each action is done once a frame,
and the time from one frame to the next is taken. A display at 60 Hz cannot go below 16.7 ms.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import wtv
from tests.browsers import BROWSERS, Browser
from wtv.problems.read import read_problems
from wtv.store.whole import write_dump

PROBLEMS, LAYERS, WIDTH, DOMAINS = 50_000, 34, 8, 8
FRAMES = """
const [map, layer, search] = ["map", "layer", "search"].map(id => document.getElementById(id));
map.scrollIntoView({block: "center"});
const box = map.getBoundingClientRect();
const wheel = {clientX: box.x + box.width / 2, clientY: box.y + box.height / 2, ctrlKey: true};
const enter = (input, value) => { input.value = value; input.dispatchEvent(new Event("input")); };
const act = {
  zoom: step => map.dispatchEvent(new WheelEvent("wheel", {...wheel, deltaY: step % 2 ? 5 : -5})),
  layer: step => enter(layer, step % (Number(layer.max) + 1)),
  search: step => enter(search, `w${step}`),
}[arguments[0]];
return (async () => {
  const times = [];
  for (let step = 0; step < 21; step++) {
    act(step);
    await new Promise(requestAnimationFrame);
    times.push(performance.now());
  }
  return times;
})();
"""


def write_large_report(folder: Path) -> Path:
    random = np.random.default_rng(0)
    domains = random.integers(DOMAINS, size=PROBLEMS)
    words = random.integers(5000, size=(PROBLEMS, 50))
    rows = [
        {"problem": " ".join(f"w{word}" for word in own), "domain": f"domain {domain}"}
        for own, domain in zip(words, domains, strict=True)
    ]
    states = {}
    for layer in range(LAYERS):
        centres = 2 * random.standard_normal((DOMAINS, WIDTH), np.float32)
        states[str(layer)] = centres[domains] + random.standard_normal(
            (PROBLEMS, WIDTH), np.float32
        )
    write_dump(folder / "dump.h5", read_problems(rows), {"mean": states}, model="synthetic")
    wtv.write_report(folder / "dump.h5", folder / "report.html", k=DOMAINS)
    return folder / "report.html"


def measure(browser: Browser, report: Path) -> dict[str, object]:
    start = time.perf_counter()
    browser.open(report)
    record: dict[str, object] = {"browser": browser.name, "page": report.name}
    record["MB"] = report.stat().st_size / 1e6
    record["open, s"] = time.perf_counter() - start
    for action in ("zoom", "layer", "search"):
        record[f"{action}, ms a frame"] = np.median(np.diff(browser.run(FRAMES, action)))
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", type=Path)
    reports = parser.parse_args().reports
    records = []
    with tempfile.TemporaryDirectory() as folder:
        reports = reports or [write_large_report(Path(folder))]
        for name in BROWSERS:
            browser = Browser(name, Path(folder))
            try:
                records += [measure(browser, report.resolve()) for report in reports]
            finally:
                browser.driver.quit()
    print(pd.DataFrame(records).round(1).to_string(index=False))


if __name__ == "__main__":
    main()
