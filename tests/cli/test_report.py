import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from sonnx_q.cli import clock
from tests.tools_support import parsed

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
UNRULY = '</title></td><img src=x onerror="document.title=1"><script>x()</script>&amp;'
CODED = """g (float[4] x) => (float[4] y) {
    codes = QuantizeLinear(x, scale, zero)  back = DequantizeLinear(codes, scale, zero)  y = Neg(back) }"""
# Runs in the browser, in a copy of the page that lets it.
PROBE = """<script>
const all = (query) => [...document.querySelectorAll(query)];
const box = (x) => x.getBoundingClientRect();
const seen = {
  tags: [...new Set(all("body *").map((x) => x.localName))],
  cells: all("td").map((x) => x.textContent),
  headings: all("h2").map((x) => x.textContent),
  bars: all(".bar").map((x) => box(x).height),
  alarm: [box(all(".alarm")[0]).top, box(all(".alarm")[0]).bottom],
  limits: all("svg:last-of-type line").map((x) => (box(x).top + box(x).bottom) / 2),
  spills: document.documentElement.scrollWidth > innerWidth,
};
document.body.textContent = JSON.stringify(seen);
</script>"""


@pytest.fixture
def pair(shell, monkeypatch):
    """The changed model can hold -5 to 122.5, and meets -20 to 50."""
    monkeypatch.setattr(clock, "_SECONDS", 0)
    original = parsed("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    original.graph.node[0].name = UNRULY
    onnx.save(original, "old.onnx")
    onnx.save(parsed(CODED, scale=np.float32(0.5), zero=np.uint8(10)), "new.onnx")
    np.save("x.npy", np.float32([-20, 0, 1, 50]))
    return "compare old.onnx new.onnx x.npy --html report.html"


def test_ranges_are_in_the_format_s_units(shell, pair):
    (found,) = shell.json(pair)["ranges"]
    ends = {"lowest": -30, "highest": 110, "format_lowest": 0, "format_highest": 255}
    assert found == {"value": "codes", "format": "uint8", **ends, "clipped": 0.25}


def test_the_page_stands_alone(shell, pair):
    shell.text(pair)
    page = Path("report.html").read_text("utf-8")
    assert html.escape(UNRULY, quote=False) in page
    assert not re.search(r"<(script|img|link)|url\(|https?:", page)
    assert "0 bytes → 5 bytes" in page


def test_an_overflow_of_float16_is_shown(shell, pair):
    onnx.save(parsed("g (float[4] x) => (float[4] y) { y = Exp(x) }"), "old.onnx")
    onnx.save(parsed("g (float16[4] x) => (float16[4] y) { y = Exp(x) }"), "new.onnx")
    found = shell.json(pair)["ranges"][-1]
    assert (found["format_highest"], found["clipped"]) == (65504, 0.25)
    assert found["highest"] == pytest.approx(np.exp(50))
    page = Path("report.html").read_text("utf-8")
    assert "First overflow: 'y'" in page
    assert not re.search(r'="[^"]*\b(nan|inf)\b', page)


def test_models_without_float_layers_get_a_page(shell, pair):
    for name in ("old.onnx", "new.onnx"):
        onnx.save(parsed("g (float[4] x) => (int64[1] y) { y = ArgMax(x) }"), name)
    shell.text(pair)
    assert "no layers match" in Path("report.html").read_text("utf-8")


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_in_a_browser(shell, pair, tmp_path):
    shell.text(pair)
    page = Path("report.html").read_text("utf-8").replace("default-src 'none';", "")
    (probed := tmp_path / "probed.html").write_text(page + PROBE, "utf-8")
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --disable-component-update"
    command = [CHROMIUM, *flags.split(), f"--user-data-dir={tmp_path}/profile", "--dump-dom", probed.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=600).stdout
    seen = json.loads(html.unescape(dom.partition("<body>")[2].partition("</body>")[0]))
    assert UNRULY in seen["cells"]
    assert "img" not in seen["tags"]
    assert "Layers to blame" in seen["headings"]
    assert [height > 10 for height in seen["bars"]] == [True] * 3
    assert not seen["spills"]
    lowest, highest = seen["limits"]
    drawn = [255 * (y - lowest) / (highest - lowest) for y in seen["alarm"]]
    assert drawn == pytest.approx([110, -30], abs=1)
