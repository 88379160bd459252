"""`report.html` in real Chromium."""

import pytest
from playwright.sync_api import expect
from support.synthetic import create_synthetic_cell

import misclick

LEADERBOARD_SELECTOR = "[data-cell]:not([hidden]) [data-sheet=leaderboard]"


@pytest.fixture
def open_page(chromium):
    """Fails the test on any console message, script error or request."""
    errors = []

    def open_report(directory, width=1280, scheme="light"):
        page, url = (
            chromium.new_page(viewport={"width": width, "height": 900}, color_scheme=scheme),
            directory.as_uri(),
        )
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "request", lambda request: request.url.startswith(("data:", url)) or errors.append(request.url)
        )
        page.goto(f"{url}/report.html")
        return page

    yield open_report
    assert errors == []


def read_column(page, title):
    index = page.locator(f"{LEADERBOARD_SELECTOR} th").all_text_contents().index(title) + 1
    return page.locator(f"{LEADERBOARD_SELECTOR} tr:not([hidden]) td:nth-child({index})")


class TestPage:
    @pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark")])
    def test_every_section_is_drawn_within_the_window(self, open_page, report_directory, width, scheme):
        page = open_page(report_directory, width, scheme)
        page.evaluate("document.querySelectorAll('details').forEach((part) => part.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("[data-cell]:not([hidden]) [data-chart] > svg").count() >= 6
        assert page.locator("#gallery .card image").count() == 12
        expect(page.locator("[data-sheet=transfer] tbody tr")).to_have_count(3)

    def test_the_leaderboard_fits_at_1280_pixels(self, open_page, report_directory):
        table = open_page(report_directory).locator(f"{LEADERBOARD_SELECTOR} .scroll")
        assert table.evaluate("(element) => element.scrollWidth - element.clientWidth") == 0
        bar, bounds = (
            table.locator(selector).first.bounding_box() for selector in (".span", ".span ~ small")
        )
        assert bar["x"] + bar["width"] <= bounds["x"]

    def test_recommendation_matches_tables(self, open_page, report_directory, evaluation):
        answer = open_page(report_directory).locator(".answer").first
        cell = evaluation.cells.row(0, named=True)
        expect(answer.locator(".verdict")).to_contain_text("Use")
        expect(answer).to_contain_text(cell["best"])
        expect(answer).to_contain_text(f"{cell['accuracy']:.1%}")

    def test_the_leaderboard_sorts_and_filters(self, open_page, report_directory):
        page = open_page(report_directory)
        for descending in False, True:
            page.locator(f"{LEADERBOARD_SELECTOR} th button", has_text="Brier").click()
            values = read_column(page, "Brier").evaluate_all(
                "(cells) => cells.map((cell) => +cell.dataset.value)"
            )
            assert len(values) > 27
            assert values == sorted(values, reverse=descending)
        page.locator(f"{LEADERBOARD_SELECTOR} select").select_option(label="attention")
        assert set(map(str.strip, read_column(page, "Family").all_text_contents())) == {"attention"}

    def test_the_gallery_starts_with_confident_misses_and_filters(self, open_page, report_directory):
        page = open_page(report_directory)
        items = page.evaluate("JSON.parse(document.getElementById('data-1').textContent).clicks")
        probabilities = [item["p"] for item in items if item["miss"]]
        assert (items[0]["miss"], probabilities) == (True, sorted(probabilities))
        page.locator("#gallery select").first.select_option("hit")
        assert set(page.locator("#gallery .card .outcome b").all_text_contents()) == {"Hit"}
        page.get_by_label("Search").fill("no such words")
        expect(page.locator("#gallery [role=status]")).to_have_text("No click here matches.")

    def test_the_url_and_the_sort_order_follow_the_cell(self, open_page, report_directory):
        page = open_page(report_directory)
        page.locator(f"{LEADERBOARD_SELECTOR} th button", has_text="Brier").click()
        page.locator("#cell").select_option("2")
        expect(page.locator(f"{LEADERBOARD_SELECTOR} th[aria-sort]")).to_have_text("Brier")
        page.locator("nav a", has_text="Curves").click()
        page.goto("about:blank")
        page.go_back()
        assert page.url.endswith("#cell-2/curves")
        expect(page.locator("#cell")).to_have_value("2")
        expect(page.locator("#scores [data-cell='2']")).to_be_visible()

    def test_keyboard_focus_stays_with_the_reader(self, open_page, report_directory):
        page = open_page(report_directory)
        page.locator("#picker select").select_option(index=1)
        expect(page.locator("#picker select")).to_be_focused()
        page.locator("[data-cell]:not([hidden]) [data-chart] > svg").first.press("ArrowRight")
        expect(page.locator(".tip:not([hidden])")).to_contain_text("Clicks executed")
        page.get_by_role("button", name="Show more").press("Enter")
        expect(page.locator("#gallery .card").nth(12)).to_be_focused()
        scroll_position = page.evaluate("scrollY")
        page.locator("nav a").nth(1).focus()
        page.keyboard.press("Tab")
        assert page.evaluate("scrollY") == scroll_position

    def test_injected_markup_is_escaped(self, open_page, report_directory, injection_text):
        page, shown = open_page(report_directory), set()
        for index in "123":
            page.locator("#cell").select_option(index)
            page.locator("#gallery .card").first.click()
            shown.add(page.locator("dialog h3").text_content())
            page.keyboard.press("Escape")
        assert shown == set(injection_text)
        assert (page.title(), page.locator("img").count()) == ("misclick: 3 cells", 0)

    @pytest.mark.parametrize("items", [1, 8, 100])
    def test_renders_single_cell_of_any_size(self, open_page, tmp_path, items):
        misclick.evaluate(create_synthetic_cell(items, width=0), tmp_path, splits=2, draws=0)
        page = open_page(tmp_path)
        assert not {"None", "nan", "NaN", "undefined"} & set(
            " ".join(page.locator("p, td, dd").all_text_contents()).split()
        )
        expect(page.locator("#across")).to_have_count(0)


def test_screenshots_can_be_omitted(evaluation, tmp_path):
    for with_screenshots in True, False:
        result = misclick.write_report(evaluation, tmp_path, screenshots=with_screenshots)
        assert (
            result.screenshots
            == with_screenshots
            == ("data:image/" in (tmp_path / "report.html").read_text("utf-8"))
        )
