"""What a report holds, read from its file."""

import json
import re


def titles(path):
    return re.findall('<section id="s[0-9]+"><h2>(.*?)</h2>', path.read_text(encoding="utf-8"))


def data(path):
    pattern = '<script id="data" type="application/json">(.*?)</script>'
    return json.loads(re.search(pattern, path.read_text(encoding="utf-8"))[1])
