"""The scanner and the change check in Chromium."""

import asyncio
import io
import shutil

import msgspec
import pytest
from PIL import Image

from misclick.pages.changes import compare_screenshot, find_change, perform_action
from misclick.pages.scanner import capture_state, get_element_handle
from misclick.pages.steps import run_steps

pytestmark = pytest.mark.slow

TABLE = """<style>@keyframes spin { to { rotate: 360deg } } td { width: 110px; height: 30px }</style>
<table id=table>%s</table>
<script>
  events = [];
  for (const type of ["click", "dblclick", "contextmenu", "mousedown", "mouseup"])
    document.addEventListener(type, event => events.push(type));
</script>"""
ROW = "<tr><td>{}<td>{}<td><button>Delete</button>"
SPINNER = "<div style='width: 14px; height: 14px; border-top: 3px solid; animation: spin 0.3s linear infinite'></div>"


@pytest.fixture
def page(chromium):
    with chromium.new_page(viewport={"width": 640, "height": 400}) as page:
        yield page


def scan_controls(page, html, **options):
    page.set_content(html)
    controls = run_steps(page, capture_state(page, **options)).scan.controls
    return [control for control in controls if control.is_interactive]


def get_center(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def load_table(page, *rows):
    page.set_content(TABLE % "".join(ROW.format(*row) for row in rows))
    return get_center(page.locator("button").first)


def detect_changes(page, point, script):
    """Return whether `script` changes the target: by state, by PNG and by a resized JPEG."""
    state, png, jpeg = run_steps(page, capture_state(page)), page.screenshot(caret="initial"), io.BytesIO()
    Image.open(io.BytesIO(png)).convert("RGB").resize((512, 320)).save(jpeg, "JPEG", quality=80)
    page.evaluate(f"() => {{ {script} }}")
    current = run_steps(page, capture_state(page))
    reasons = [
        run_steps(page, compare_screenshot(page, current, point, data)) for data in (png, jpeg.getvalue())
    ]
    return [reason is not None for reason in (run_steps(page, find_change(state, point)), *reasons)]


class TestScanner:
    @pytest.mark.parametrize(
        "rule",
        ["span { visibility: hidden }", "button { margin-left: 50px }", "div { z-index: 1 !important }"],
    )
    def test_second_scan_sees_a_style_change_without_a_dom_mutation(self, page, rule):
        html = "<style>%s</style><div style='position: fixed; inset: 0; z-index: -1'></div><button>Save <span>all"
        expected = scan_controls(page, html % rule)
        assert scan_controls(page, html % "") != expected
        page.evaluate("rule => document.styleSheets[0].insertRule(rule)", rule)
        controls = run_steps(page, capture_state(page)).scan.controls
        assert [control for control in controls if control.is_interactive] == expected

    def test_names_roles_icons_and_rows(self, page):
        controls = scan_controls(
            page,
            """<label for=mail>Email</label> <input id=mail>
            <button><i class="fa fa-trash fa-fw">\uf1f8</i></button>
            <div onclick="void 0">Expand</div> <span style="cursor: pointer">More</span>
            <div><div class=card><b>Anna</b> <a href=#>Edit</a></div>
            <div class=card><b>Boris</b> <a href=#>Edit</a></div></div>
            <button hidden>Hidden</button> <button style="margin-top: 900px; display: block">Offscreen</button>""",
        )
        assert [(control.role, control.name) for control in controls] == [
            *(("textbox", "Email"), ("button", "trash"), ("clickable", "Expand"), ("clickable", "More")),
            *(("link", "Edit"), ("link", "Edit")),
        ]
        assert len(controls[0].boxes) == 2
        assert [control.context for control in controls[-2:]] == ["Anna Edit", "Boris Edit"]

    def test_offscreen_controls_are_optional(self, page):
        (control,) = scan_controls(
            page, "<button style='margin-top: 900px'>Far</button>", include_offscreen=True
        )
        state = run_steps(page, capture_state(page, include_offscreen=True))
        assert (
            run_steps(page, get_element_handle(state, control)).evaluate("element => element.textContent")
            == "Far"
        )

    def test_typed_values_are_not_read(self, page):
        page.set_content(
            """<table><tr><td><label>Name <input></label><td><input type=password aria-labelledby=note>
            <td><label>Note <textarea id=note>SECRET</textarea></label><td><div contenteditable><p>x</div>
            <td><button>Save</button></table>"""
        )
        for field in page.locator("input, textarea, [contenteditable]").all():
            field.fill("SECRET")
        scan = run_steps(page, capture_state(page)).scan
        assert sum(control.role == "textbox" for control in scan.controls) == 4
        assert b"SECRET" not in msgspec.json.encode(scan)

    def test_frames_and_shadow_roots(self, page):
        controls = scan_controls(
            page,
            """<div><template shadowrootmode=open><button><slot></slot></button></template>Slotted</div>
            <iframe sandbox=allow-scripts style="margin: 30px; scale: 0.8"
                srcdoc="<button onclick='this.value += 1'>Framed</button>"></iframe>""",
        )
        assert [control.name for control in controls] == ["Slotted", "Framed"]
        x1, y1, x2, y2 = controls[1].boxes[0]
        for point in ((x1 + 2, y1 + 2), (x2 - 2, y2 - 2)):
            page.mouse.click(*point)
        assert page.frames[1].locator("button").get_attribute("value") == "11"

    @pytest.mark.parametrize("count", [1, 700])
    def test_modal_dialog_hides_the_controls_behind_it(self, page, count):
        html = (
            "<a href=#>a</a> " * count
            + "<dialog id=modal><button>OK</button></dialog><script>modal.showModal()</script>"
        )
        assert [control.name for control in scan_controls(page, html)] == ["OK"]


class TestChangeCheck:
    @pytest.mark.parametrize(
        ("cell", "script"),
        [
            (SPINNER, ""),
            ("<span id=cell>12:00:09</span>", "cell.textContent = '12:00:10'"),
            ("<span id=cell>10 seconds left</span>", "cell.textContent = '9 seconds left'"),
            ("<input id=cell size=5>", "cell.focus()"),
            ("", "table.innerHTML = table.innerHTML"),
            ("", "table.rows[1].cells[0].textContent = 'Chloe'"),
        ],
    )
    def test_unrelated_change_defers_nothing(self, page, cell, script):
        point = load_table(page, ("Anna", cell), ("Boris", ""))
        page.evaluate("document.querySelector('input')?.focus()")
        assert detect_changes(page, point, script) == [False] * 3

    @pytest.mark.parametrize(
        ("names", "script"),
        [
            (
                ("Anna", "Boris"),
                f"table.tBodies[0].insertAdjacentHTML('afterbegin', '{ROW.format('Chloe', '')}')",
            ),
            (("Anna", "Boris"), "table.rows[0].remove()"),
            (("Anna",), "table.innerHTML = table.innerHTML.replace('Anna', 'Boris')"),
            (("Order 1048",), "table.rows[0].cells[0].textContent = 'Order 1049'"),
            (("10:30", "11:00"), "table.rows[0].cells[0].textContent = '10:00'"),
            (("Anna",), "table.remove()"),
            (("Anna",), "document.body.appendChild(document.createElement('dialog')).showModal()"),
        ],
    )
    def test_changed_target_is_detected(self, page, names, script):
        point = load_table(page, *((name, "") for name in names))
        assert detect_changes(page, point, script) == [True] * 3

    def test_closed_menu_over_a_part_of_a_control_is_detected(self, page):
        page.set_content(
            """<button style="width: 300px; height: 40px">Delete</button>
            <div id=menu style="position: fixed; top: 0; left: 200px; padding: 60px; background: tan">"""
        )
        assert detect_changes(page, (250, 30), "menu.hidden = true") == [True] * 3

    def test_state_distinguishes_rows_that_look_the_same(self, page):
        point = load_table(page, ("Untitled", ""), ("Untitled", ""))
        assert detect_changes(page, point, "table.rows[0].remove()")[0]

    @pytest.mark.parametrize(
        ("action", "end_point", "expected"),
        [
            ("click", None, "click"),
            ("double_click", None, "dblclick"),
            ("right_click", None, "contextmenu"),
            ("drag", (500, 300), "mouseup"),
        ],
    )
    def test_action_is_cancelled_by_a_change_during_the_press(self, page, action, end_point, expected):
        point = load_table(page, ("Anna", ""), ("Boris", ""))
        assert (
            run_steps(
                page, perform_action(page, run_steps(page, capture_state(page)), point, action, end_point)
            )
            is None
        )
        assert expected in page.evaluate("events.splice(0)")
        page.mouse.move(600, 390)
        page.evaluate(
            "addEventListener('pointerdown', () => table.rows[0].remove(), { once: true, capture: true })"
        )
        assert run_steps(
            page, perform_action(page, run_steps(page, capture_state(page)), point, action, end_point)
        )
        assert page.evaluate("events") == []
        page.mouse.click(*point)
        assert "click" in page.evaluate("events")

    @pytest.mark.parametrize(
        ("duration_ms", "expected"), [(50, ["mousedown", "mouseup", "click"]), (60_000, [])]
    )
    def test_click_waits_only_for_a_brief_hover_effect(self, page, duration_ms, expected):
        point = load_table(page, ("Anna", ""))
        page.evaluate(
            """duration => table.addEventListener('mouseover', () => {
                table.hidden = true;
                setTimeout(() => table.hidden = false, duration);
            }, { once: true })""",
            duration_ms,
        )
        reason = run_steps(page, perform_action(page, run_steps(page, capture_state(page)), point))
        assert (page.evaluate("events"), reason is None) == (expected, bool(expected))

    def test_hover_effects_do_not_cancel_a_click(self, page):
        point = load_table(page, ("Anna", "<span class=hint>Details</span>"))
        page.add_style_tag(content="tr:not(:hover) .hint { display: none }")
        assert run_steps(page, perform_action(page, run_steps(page, capture_state(page)), point)) is None

    def test_change_inside_a_frame_is_detected(self, page):
        page.set_content(
            f"<iframe width=500 style='margin: 40px' srcdoc='<table>{ROW.format('Anna', '')}'></iframe>"
        )
        point = get_center(page.frames[1].locator("button"))
        assert detect_changes(page, point, "") == [False] * 3
        assert (
            detect_changes(page, point, "frames[0].document.querySelector('td').textContent = 'Anne'")
            == [True] * 3
        )

    def test_navigation_is_a_change(self, page):
        point, state = load_table(page, ("Anna", "")), run_steps(page, capture_state(page))
        page.goto("data:text/html,<p>Other")
        assert run_steps(page, perform_action(page, state, point)) == "the page navigated"


def test_async_page_runs_the_same_steps():
    from playwright.async_api import async_playwright

    async def click_twice():
        async with async_playwright() as playwright:
            page = await (
                await playwright.chromium.launch(executable_path=shutil.which("chromium"))
            ).new_page()
            await page.set_content("<button onclick='this.textContent = `Undo`'>Delete</button>")
            state = await run_steps(page, capture_state(page))
            return [await run_steps(page, perform_action(page, state, (20, 18))) for _ in range(2)]

    assert asyncio.run(click_twice()) == [None, "the text or state of the target changed"]
