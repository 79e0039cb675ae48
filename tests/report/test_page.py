"""The report, as Chromium shows it."""

import cProfile
import pstats
import shutil

import pytest
from playwright.sync_api import sync_playwright

import kernsmith as ks
from kernsmith.cli import main
from kernsmith.ir.trace import Call, Trace
from kernsmith.tune.records.record import Work
from kernsmith.tune.search.point import Move

HOSTILE = "</title></pre></svg><script>document.title='owned'</script><img src=x onerror=alert(1)> \"' {{ 7*7 }} */ é中"
LONG = "encoder.layer.0.attention." * 12
PEAK, BANDWIDTH = 100e9, 10e9
AT_THE_PEAK = Work(2, 200_000_000, 1_000_000, PEAK, BANDWIDTH, 2e-3)
HALF_THE_BANDWIDTH = Work(1, 1_000_000, 5_000_000, PEAK, BANDWIDTH, 0.5e-3)


def trial(name, factor, outcome, work=AT_THE_PEAK, **fields):
    """A factor of 1 is the default. The outcome is milliseconds, or a failure."""
    result = {"failure": outcome} if isinstance(outcome, str) else {"run_secs": (outcome / 1000,)}
    values = {"task_name": name, "task_key": name, "target": "model=znver4;threads=8", "device": "bench", "work": work}
    point = (Move("tile", factor, 1),) if factor > 1 else ()
    return ks.TuningRecord(trace=Trace((Call("split", (name, factor)),)), point=point, **values | result | fields)


RECORDS = [
    trial(HOSTILE, 1, 4.0, HALF_THE_BANDWIDTH),
    trial("conv", 1, 6.0),
    trial("conv", 2, "run failed: wrong answer: output 0 is nan at [1, 2], and should be 3.0"),
    trial("conv", 3, 1.5, beaten=True),
    trial("conv", 4, 2.0, source="define void @kernel()"),
    trial(HOSTILE, 2, "run failed: wrong answer: output 0 is 7.5 at [9], and should be -inf"),
    trial(HOSTILE, 3, f"build failed: line 12: {HOSTILE}\nmore"),
    trial(HOSTILE, 4, 1.0, HALF_THE_BANDWIDTH, source=HOSTILE, device=HOSTILE),
    trial(HOSTILE, 5, "run failed: wrong answer: output 0 was not written at [0]"),
    trial(LONG + "\x1b[2J\u202e", 1, 0.001, Work(), target=HOSTILE, precision="tf32"),
    trial("hopeless", 1, "run failed: timed out after 5 s", target="name=Mali;language=opencl"),
]


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    """The page, and every address that it asked for or complaint that it raised."""
    folder, events = tmp_path_factory.mktemp("report"), []
    ks.Database(folder).add(RECORDS)
    assert main(["report", "--work-dir", str(folder), "-o", str(folder / "a report.html")]) == 0
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND"
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[offline]).new_page()
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto((folder / "a report.html").as_uri())
        yield page, events


@pytest.fixture
def page(shown):
    shown[0].set_viewport_size({"width": 1200, "height": 800})
    return shown[0]


def texts(page, selector):
    return [text.strip() for text in page.locator(selector).all_text_contents()]


def test_it_needs_no_other_file_and_hostile_text_stays_text(shown):
    page, events = shown
    assert events == [page.url]
    assert page.title() == "Tuning report" and page.locator("script, img").count() == 0
    assert texts(page, "h2") == ["Mali, opencl", f"{HOSTILE}, tf32", "znver4, 8 threads"]
    assert texts(page, ".name bdi") == [LONG + r"\x1b[2J\u202e", "conv", HOSTILE]
    assert texts(page, ".source") == ["define void @kernel()", HOSTILE]


def test_the_figures_are_the_winners(page):
    assert texts(page, "#t3 dt + dd") == ["5.00 ms", "3.20x", "9", "4"]
    assert texts(page, "#t3k1 [data-label]") == ["2", "2.00 ms", "80%", "3.00x", "100%"]
    assert texts(page, "#t3k2 [data-label]") == ["1", "1.00 ms", "20%", "4.00x", "50%"]
    widths = [bar.bounding_box()["width"] for bar in page.locator("#t3 .bar b").all()]
    assert [12 * width / widths[0] for width in widths] == pytest.approx([12, 4, 4, 1], abs=0.05)
    assert not page.locator("#t3k1 .trace").is_visible()
    page.click("#t3k1 summary")
    assert page.inner_text("#t3k1 .trace") == "schedule.split('conv', 4)"


def test_failures_are_grouped_by_cause(page):
    assert texts(page, "#t3 .failures summary") == ["3run failed: wrong answer", f"1build failed: line 12: {HOSTILE}"]
    assert texts(page, "#t1 .failures summary") == ["1run failed: timed out"]


def covers(path, x, y):
    return path.evaluate("(path, [x, y]) => path.isPointInStroke(new DOMPoint(x, y))", [x, y])


def test_the_curve_falls_from_the_default_time_to_the_tuned(page):
    chart = page.locator("#t3 svg").first

    def reading(anchor, coordinate, value):
        """Where a value lies, going by the printed scale."""
        labels = [text for text in chart.locator(f"text[text-anchor={anchor}]").all()[:2]]
        (first, start), (second, end) = ((float(t.text_content()), float(t.get_attribute(coordinate))) for t in labels)
        return start + (value - first) * (end - start) / (second - first)

    for trials, milliseconds in [(0.5, 16), (3.5, 16), (4.5, 8), (7.5, 8), (8.5, 5)]:
        baseline = 4
        assert covers(
            chart.locator(".line"), reading("middle", "x", trials), reading("end", "y", milliseconds) - baseline
        )


def test_only_the_kernel_at_its_limit_touches_the_roof(page):
    roofs = page.locator("#t3 .roof").all()
    for number, touches in [(1, True), (2, False)]:
        circle = page.locator(f"a[href='#t3k{number}'] circle")
        centre = float(circle.get_attribute("cx")), float(circle.get_attribute("cy"))
        assert any(covers(roof, *centre) for roof in roofs) == touches
    assert texts(page, "#t3 figcaption .key") == ["float32 peak, 100 GFLOP/s", "memory, 10.0 GB/s"]


@pytest.mark.parametrize("width", [320, 780])
def test_it_fits_a_narrow_screen_with_everything_open(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = false)")


def test_it_follows_the_colour_scheme(page):
    def brightness(scheme, part):
        page.emulate_media(color_scheme=scheme)
        return sum(map(int, page.evaluate(f"getComputedStyle(document.body).{part}")[4:-1].split(","))) / 3

    assert brightness("light", "backgroundColor") > 200 > 60 > brightness("light", "color")
    assert brightness("dark", "color") > 200 > 60 > brightness("dark", "backgroundColor")


def test_an_empty_database_or_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ks.Error, match=r"no records in .*tuning\.sqlite: tune first"):
        ks.write_report(tmp_path, tmp_path / "report.html")
    with pytest.raises(ks.Error, match="does not exist"):
        ks.write_report(tmp_path, tmp_path / "nowhere" / "report.html")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("trials_a_task", [5, 10_000])
def test_ten_times_the_records_cost_at_most_twelve_times_the_calls(trials_a_task, tmp_path):
    def calls(count):
        source, copy = ks.Database.in_memory(), ks.Database.in_memory()
        outcomes = [f"run failed: error {n}" if n % 7 == 3 else 1 + 1 / (n + 1) for n in range(count)]
        source.add(trial(f"task {n // trials_a_task}", n % trials_a_task + 1, outcomes[n]) for n in range(count))
        with cProfile.Profile() as profile:
            source.export_jsonl(tmp_path / "records.jsonl")
            copy.import_jsonl(tmp_path / "records.jsonl")
            ks.write_report(copy, tmp_path / "report.html")
        return pstats.Stats(profile).total_calls

    # Compiling the template costs the same for any count, and would hide a growth.
    _, base, small, large = map(calls, (5, 5, 5 + 50, 5 + 500))
    assert large - base <= 12 * (small - base)
