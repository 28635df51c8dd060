"""Drives the HTML report with mouse and keyboard in Chromium."""

from dataclasses import replace

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from bpftrace_perf.model.event_info import EventInfo
from bpftrace_perf.model.frames import Function
from tests.browser import open_page, start_browser, wait_for_script
from tests.formats.synthetic_reports import LOADS, make_load_sample, make_synthetic_report, save_report
from tests.formats.test_pprof import DEMO_ARGUMENTS
from tests.tool import run_cli
from tests.views.diff_inputs import make_report, run_diff

pytestmark = pytest.mark.xdist_group("browser")
ROW_HEIGHT = 19


class Page:
    def __init__(self, browser, directory):
        self.browser, self.path = browser, directory / "report.html"

    def open(self, report=None):
        open_page(self.browser, save_report(report, self.path) if report else self.path)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def get_texts(self, selector):
        return self.browser.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
        )

    def move_pointer(self, x_fraction, depth):
        canvas = self.find(".flame canvas")
        x, y = (
            (x_fraction - 0.5) * canvas.size["width"],
            (depth + 0.5) * ROW_HEIGHT - canvas.size["height"] / 2,
        )
        return ActionChains(self.browser, 0).move_to_element_with_offset(canvas, x, y)

    def get_tooltip(self, x_fraction, depth):
        self.move_pointer(x_fraction, depth).perform()
        return self.find("#tip").text

    def get_pixel(self, x_fraction, depth):
        script = "const [c, x, y] = arguments; return [...c.getContext('2d').getImageData(x * c.width, y, 1, 1).data]"
        return self.browser.execute_script(
            script, self.find(".flame canvas"), x_fraction, depth * ROW_HEIGHT + 1
        )

    def select_option(self, label, text):
        Select(self.find(f"[aria-label='{label}']")).select_by_visible_text(text)

    def click_button(self, text):
        self.browser.find_element("xpath", f"(//button[.='{text}'])[last()]").click()


@pytest.fixture(scope="module")
def browser():
    with start_browser() as driver:
        yield driver


@pytest.fixture
def page(browser, tmp_path):
    yield Page(browser, tmp_path)
    assert browser.get_log("browser") == []


def test_flame_graph_metric_zoom_and_search(page):
    page.open(make_synthetic_report("mem", {"loads": LOADS}))
    assert page.get_tooltip(0.58, 2) == "get\n60.0% of load latency: 6,000 cycles"
    assert page.get_tooltip(0.62, 3) == "lookup\n15.0% of load latency: 1,500 cycles"
    assert page.get_tooltip(0.95, 3).startswith("level: L3\n15.0%")
    page.move_pointer(0.7, 2).click().perform()
    assert (
        page.get_tooltip(0.02, 2) == page.get_tooltip(0.98, 2) == "put\n15.0% of load latency: 1,500 cycles"
    )
    page.find("body").send_keys(Keys.ESCAPE)
    assert page.get_tooltip(0.02, 2).startswith("get")
    page.find("[aria-label=Search]").send_keys("LOOK|^get")  # a stack with both counts once
    assert page.get_texts(".status") == ["Matched: 75.0% of all."]
    page.select_option("Weigh by", "events")
    assert page.get_texts(".status") == ["Matched: 25.0% of all."]
    assert page.get_tooltip(0.3, 2) == "scan\n75.0% of events: 75"


def test_hierarchy_histogram_warnings_and_theme(page):
    page.open(make_synthetic_report("mem", {"loads": LOADS}))
    assert page.get_texts("h2") == [
        "Flame graph",
        "Self and inclusive load latency",
        "Memory hierarchy",
        "load latency",
        "By symbol",
    ]
    assert page.get_texts(".overview td:nth-child(-n+2)") == ["L2", "10.0%", "L3", "15.0%", "RAM", "75.0%"]
    assert page.find("tr:last-child .bar div").get_attribute("style") == "width: 75%;"
    ActionChains(page.browser, 0).move_to_element(page.find(".plot div")).perform()
    assert page.find("#tip").text == "20-21 cycles\n50.0% of events, 1 samples"
    assert page.get_texts("#notes li")[0] == "a note"
    light = page.get_pixel(0.5, 1)
    page.click_button("Light / dark")
    assert sum(page.get_pixel(0.5, 1)) < sum(light)


def test_tables_sort_by_value_and_reach_every_row(page):
    samples = [
        make_load_sample(f"f{n}", level="L2", latency=n * 10) for n in range(151)
    ]  # the latency of f0 is unknown
    page.open(make_synthetic_report("mem", {"loads": samples}, ["symbol"]))
    page.click_button("max")
    assert page.get_texts("td:last-child")[:2] == ["f150", "f149"]
    page.click_button("max")
    page.click_button("Show more of 151 rows")
    assert page.get_texts("td:last-child") == [f"f{n}" for n in [*range(1, 151), 0]]
    page.find("[aria-label=Filter]").send_keys("f150")
    assert page.get_texts("td:last-child") == ["f150"]


def test_names_are_escaped_and_csp_blocks_fetch(page):
    name = "</script><!--<b>$data&amp;é"
    page.open(
        make_synthetic_report(
            "profile", {name: [{"stack": [name + "\x1b"], "period": 1}] * 100, "idle": []}, ["stack"]
        )
    )
    assert page.get_tooltip(0.5, 1).startswith(name + "\\x1b\n")
    assert page.get_texts("nav button") == [name, "idle"]
    assert page.get_texts("td:last-child") == [name + "\\x1b"] * 2
    assert page.get_texts("b") == []
    assert (
        page.browser.execute_async_script(
            "fetch('data:,').then(() => 'loaded', () => 'refused').then(arguments[0])"
        )
        == "refused"
    )
    assert "Content Security Policy" in page.browser.get_log("browser")[0]["message"]
    page.click_button("idle")
    wait_for_script(page.browser, "document.querySelector('main').textContent.includes('No samples')")


def test_deepest_stacks_scroll(page):
    page.open(
        make_synthetic_report(
            "profile", {"e": [{"stack": [f"f{n}" for n in range(1020)], "period": 1}]}, ["stack"]
        )
    )
    page.browser.execute_script(f"document.querySelector('.viewport').scrollTop = {900 * ROW_HEIGHT}")
    assert page.get_tooltip(0.5, 1).startswith("f900\n")


def get_function_rows(page):
    cells = page.get_texts(".functions td")
    return {cells[index + 3]: tuple(cells[index : index + 2]) for index in range(0, len(cells), 4)}


def test_inverted_graph_and_inclusive_costs(page):
    samples = [*LOADS, make_load_sample("main", "scan", "scan", level="L1", latency=100, period=100)]
    page.open(make_synthetic_report("mem", {"loads": samples}))
    assert get_function_rows(page) == {
        "scan": ("62.5%", "62.5%"),
        "lookup": ("37.5%", "37.5%"),
        "main": ("0.0%", "100.0%"),
        "get": ("0.0%", "30.0%"),
        "put": ("0.0%", "7.5%"),
    }
    page.click_button("Invert")
    assert page.get_tooltip(0.1, 1).startswith("lookup\n37.5%")
    assert page.get_tooltip(0.34, 2).startswith("put\n7.5%")
    assert page.get_tooltip(0.9, 3).startswith("main\n50.0%")


def test_self_time_of_a_wait_is_at_its_symbol(page):
    samples = [
        {"stack": ["main", "fetch", "read", "__schedule"], "symbol": "fetch", "period": 300},
        {"stack": ["main", "nanosleep", "schedule", "__schedule"], "symbol": "main", "period": 100},
    ]
    report = make_synthetic_report("profile", {"off-cpu": samples})
    event = replace(report.events[0], info=EventInfo("nanoseconds", thread_time="wall"))
    page.open(replace(report, events=(event,)))
    rows = get_function_rows(page)
    assert (rows["fetch"], rows["main"]) == (("75.0%", "75.0%"), ("25.0%", "100.0%"))
    assert rows["__schedule"] == ("0.0%", "100.0%")
    page.click_button("Invert")
    assert page.get_tooltip(0.3, 1).startswith("fetch\n75.0%")


def test_timeline_selection_filters_graph_and_table(page):
    samples = [
        make_load_sample(
            "main", "spike" if second == 6 else "serve", level="RAM", latency=300 if second == 6 else 20
        )
        | {"time": second * 10**9}
        for second in range(10)
    ]
    page.open(make_synthetic_report("mem", {"loads": samples}, ["time", "symbol", "stack"]))
    assert get_function_rows(page)["spike"] == ("62.5%", "62.5%")
    plot, actions = page.find(".timeline-plot"), ActionChains(page.browser, 0)
    width = plot.size["width"]
    actions.move_to_element_with_offset(plot, 0.055 * width, -60).click_and_hold().move_by_offset(
        0.12 * width, 0
    )
    actions.release().perform()
    assert page.get_texts(".range") == ["5 s to 6.2 s"]
    assert get_function_rows(page) == {
        "spike": ("93.8%", "93.8%"),
        "serve": ("6.3%", "6.3%"),
        "main": ("0.0%", "100.0%"),
    }
    assert page.get_tooltip(0.5, 2) == "spike\n93.8% of load latency: 300 cycles"
    assert not page.find(".whole-run").is_displayed()
    actions.move_to_element_with_offset(page.find(".heat-map canvas"), 0.165 * width, -45).perform()
    assert page.find("#tip").text == "6 s to 6.1 s\nload latency 256-511: 100.0% of events"
    page.click_button("Whole run")
    assert get_function_rows(page)["spike"] == ("62.5%", "62.5%") and page.find(".whole-run").is_displayed()


def test_frames_are_coloured_by_kind(page):
    kinds = ("native", "kernel", "jit")
    samples = [{"stack": [Function("f", "app", kind)], "period": 1} for kind in kinds]
    page.open(make_synthetic_report("profile", {"cycles": samples}, ["stack"]))
    jit, kernel, native = (page.get_pixel(x_fraction, 1) for x_fraction in (0.2, 0.5, 0.8))
    assert page.get_texts(".legend span") == list(kinds)
    assert jit[1] > jit[0] and kernel[1] > native[1] + 10 and native[0] > native[1]


def open_diff(page, *options):
    def make_side(**counts):
        report = make_report({(name,): count for name, count in counts.items()}, by=("stack",))
        for row in report["events"][0]["rows"]:
            row["keys"]["stack"] = ["main", row["keys"]["stack"]]
        return report

    sides = make_side(a=20, b=60, gone=20), make_side(a=210, b=90)
    assert run_diff(page.path.parent, *sides, "-o", page.path, *options).returncode == 0
    page.open()


def test_differential_graph_colours_changes_of_share(page):
    open_diff(page, "--normalize", "total")
    assert page.get_tooltip(0.68, 2) == "a\n20.0% before, 70.0% after: +50.0 points"
    grown, shrunk, unchanged = page.get_pixel(0.5, 2), page.get_pixel(0.9, 2), page.get_pixel(0.5, 1)
    assert (grown[0] > grown[2], shrunk[0] < shrunk[2], unchanged[0] == unchanged[2]) == (True, True, True)
    page.select_option("Widths", "widths before")
    assert page.get_tooltip(0.82, 2) == "gone\n20.0% before, 0.0% after: -20.0 points"


def test_differential_graph_colours_changes_of_cost(page):
    open_diff(page)
    assert "total time +200.0% (100.0 to 300.0 ms)" in page.get_texts("#findings li")[0]
    assert page.get_tooltip(0.9, 2) == "b\n60 ms before, 90 ms after: +50.0%"
    red, _, blue, _ = page.get_pixel(0.9, 2)
    assert red > blue
    assert page.get_texts("tbody td")[:3] == ["20.0", "210.0", "+950.0%"]


@pytest.mark.parametrize(
    ("command_line", "heading"),
    [
        ("profile", "By comm, dso, symbol"),
        ("stages -e mem-loads", "load latency"),
        ("branches -e cycles", "By from_code, to_code"),
        ("c2c", "By cacheline, owner, data"),
        ("hazards -e mem-loads", "Flame graph"),
    ],
)
def test_every_view_of_a_recording(page, command_line, heading):
    finished = run_cli(*command_line.split(), *DEMO_ARGUMENTS, "-o", page.path)
    assert finished.returncode == 0, finished.stderr
    page.open()
    assert heading in page.get_texts("h2")
    assert page.get_tooltip(0.5, 0).startswith("all\n100.0%")


def test_where_filters_saved_report(page, tmp_path):
    saved = save_report(make_synthetic_report("mem", {"loads": LOADS}), tmp_path / "saved.json")
    assert run_cli("show", saved, "--where", "symbol == scan", "-o", page.path).returncode == 0
    page.open()
    assert page.get_texts(".overview td:nth-child(-n+2)") == ["L2", "40.0%", "L3", "60.0%"]
    assert page.get_tooltip(0.5, 2) == "scan\n100.0% of load latency: 2,500 cycles"
