"""The HTML report in a real browser: from a file, and as Jenkins serves it."""

import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from hyper_parallel.verify import check_layouts, check_precision, write_report
from tests.corpus.kernel_parts import GATHER, source
from tests.helpers import ROOT, needs_program
from tests.reports import NASTY, timed

JENKINS_POLICY = "sandbox allow-same-origin; default-src 'none'; img-src 'self'; style-src 'self';"
QUIET = ("quic", "gpu", "background-networking", "component-update", "sync")


class AsJenkins(SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("Content-Security-Policy", JENKINS_POLICY)
        super().end_headers()


@pytest.fixture
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = needs_program("chromium")
    flags = ["headless", "no-first-run", "remote-debugging-pipe", *(f"disable-{each}" for each in QUIET)]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(needs_program("chromedriver"))) as driver:
        yield driver


@pytest.mark.usefixtures("warm_server")
def test_the_page_shows_meshes_heat_maps_and_charts_with_and_without_its_styles(browser, write, tmp_path):
    report = check_layouts([ROOT / "examples" / "unchecked_group_rule.py"], meshes=["2"], effort=0.05)
    kernel = write(source(GATHER, after="if rank == 1: out[:, -8:] = 0"))
    report.precision = check_precision([kernel], num_cards=2, dtypes="bf16", cases=["fused/tails"]).precision
    report.operators = [timed(3, NASTY)]
    write_report(report, html=tmp_path / "index.html")

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(AsJenkins, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        served = f"http://127.0.0.1:{server.server_port}/index.html"
        for address, styled in (((tmp_path / "index.html").as_uri(), True), (served, False)):
            browser.get(address)
            find = partial(browser.find_elements, By.CSS_SELECTOR)
            assert ("system-ui" in find("body")[0].value_of_css_property("font-family")) == styled
            assert find("h1")[0].text == "hp-verify: FAILED: 2 findings" and not find("img, script, [src], link")
            assert len({cell.value_of_css_property("background-color") for cell in find(".glance td[bgcolor]")}) == 3
            assert "claimed [0:4, 0:5]" in find(".mesh td")[1].text
            right, wrong = (each.find_elements(By.CSS_SELECTOR, "rect[x]") for each in find("svg[aria-label]"))
            frame = find("svg[aria-label]")[1].rect
            assert not right and wrong[0].rect["x"] > frame["x"] + 0.8 * frame["width"]
            assert "2.00" in find("svg:has(title)")[0].text
        server.shutdown()
