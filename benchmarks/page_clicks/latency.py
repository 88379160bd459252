"""The time that page evidence adds to a click, beside the time of a screenshot of the same page."""

import statistics
import time
from typing import Any

from applications import LAUNCHERS, open_page
from measuring import print_table, time_call

from misclick.datasets.chromium import launch_chromium
from misclick.pages import language, matching, words
from misclick.pages.embeddings import TextEmbedder, load_embedder
from misclick.pages.evidence import EvidenceBuilder
from misclick.pages.features import compute_hit_logit
from misclick.pages.scanner import capture_state, release_state
from misclick.pages.steps import run_steps
from page_clicks.scenarios import VISITORS

INSTRUCTIONS = (
    "Open the preferences",
    "Delete the row of Anna",
    'Click the "Save" button',
    "Sign out",
    "Reload it",
)
POINT = (90, 90)
LARGE_PAGES = {
    "5,000 controls in a table": "<table>"
    + "".join(
        f"<tr><td>Order {index}<td><a href=#>Edit</a><td><button>Delete</button>" for index in range(2500)
    ),
    "5,000 controls, all in view": "<style>body{margin:0;display:flex;flex-wrap:wrap}"
    "button{width:16px;height:12px;padding:0;font-size:4px}</style>"
    + "".join(f"<button>Seat {index}</button>" for index in range(5000)),
}


def measure_latency() -> None:
    """Print milliseconds from the scan to the logit. Every click has an instruction that is not cached.

    CPU time is that of this process and of the page's main thread, without the Playwright driver's.
    """
    embedder, rows = load_embedder(), []
    if embedder is None:
        raise SystemExit("The embedding model is required.")
    with launch_chromium() as browser:
        for name, launch in LAUNCHERS.items():
            with launch() as application, open_page(browser, application) as page:
                rows.append((name, [_time_page(page, embedder) for _ in VISITORS[name](page, application)]))
        for name, html in LARGE_PAGES.items():
            with browser.new_page(viewport={"width": 1280, "height": 800}) as page:
                page.set_content(html)
                rows.append((name, [_time_page(page, embedder)]))
    print_table(
        ("Pages", "New page: median (max) ms", "CPU", "Seen page", "CPU", "Screenshot"),
        (
            (
                name,
                *(
                    f"{statistics.median(column):.0f} ({max(column):.0f})"
                    for column in zip(*times, strict=True)
                ),
            )
            for name, times in rows
        ),
    )


def _time_page(page: Any, embedder: TextEmbedder) -> tuple[float, ...]:
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def get_cpu_seconds() -> float:
        metrics = {
            metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]
        }
        return metrics["TaskDuration"] + time.process_time()

    def time_click(instruction: str) -> tuple[float, float]:
        cpu_start, start = get_cpu_seconds(), time.perf_counter()
        state = run_steps(page, capture_state(page))
        compute_hit_logit(EvidenceBuilder(state.scan, instruction, embedder).build_evidence([POINT]), POINT)
        run_steps(page, release_state(state))
        return 1000 * (time.perf_counter() - start), 1000 * (get_cpu_seconds() - cpu_start)

    page.wait_for_timeout(500)
    embedder.clear_cache()
    for module in (language, matching, words):
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()
    new_wall, new_cpu = time_click("Show the help")
    seen_wall, seen_cpu = map(statistics.median, zip(*map(time_click, INSTRUCTIONS), strict=True))
    session.detach()
    return new_wall, new_cpu, seen_wall, seen_cpu, 1000 * time_call(page.screenshot)
