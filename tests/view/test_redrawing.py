"""What a person has typed, opened, selected or scrolled to survives when the page is drawn again."""

import pytest
from playwright.sync_api import expect

from tests.view.browsing import held_back, opened, visit
from tests.view.runs import Writer, rollout

pytestmark = pytest.mark.heavy


@pytest.fixture
def writer(tmp_path):
    writer = Writer(tmp_path, config={"run": {"group_size": 2}})
    writer.commit([rollout(task, member, task / 40, f"Said {task}.") for task in range(40) for member in (0, 1)])
    return writer


def test_a_live_page_goes_on_under_open_details_and_selected_text(web_browser, writer):
    with opened(web_browser, writer) as page:
        visit(page, "overview", ".stats")
        page.get_by_text("Config", exact=True).click()
        page.locator("details[open] pre").select_text()
        writer.commit([rollout(40, 0, None)], step=True)
        expect(page.locator(".stat").nth(1)).to_contain_text("in 81 attempts")
        expect(page.locator("details[open] pre")).to_be_visible()
        assert '"group_size": 2' in page.evaluate("String(getSelection())")


def test_what_is_typed_is_kept_while_the_list_fills_and_when_a_heading_is_clicked(web_browser, writer):
    with opened(web_browser, writer) as page:
        visit(page, "rollouts", ".rollouts")
        page.get_by_label("Min reward").press_sequentially("0.")
        writer.commit([rollout(40, 0, 1.0)])
        expect(page.locator(".total")).to_have_text("81 rollouts")
        page.keyboard.type("5")
        expect(page.locator(".total")).to_have_text("41 rollouts")
        expect(page.get_by_label("Min reward")).to_have_value("0.5")

        with held_back(page, "rollouts"):
            page.get_by_role("searchbox").press_sequentially("said 3")
            page.get_by_role("link", name="Reward", exact=True).click()
        expect(page.locator("th[aria-sort=descending]")).to_have_text("Reward")
        expect(page.locator(".total")).to_have_text("20 rollouts")
        expect(page.get_by_role("searchbox")).to_have_value("said 3")


def test_back_and_the_tab_return_to_the_same_filters_and_back_to_the_same_place(web_browser, writer):
    with opened(web_browser, writer) as page:
        visit(page, "rollouts", ".rollouts")
        page.get_by_label("Min reward").fill("0.25")
        expect(page.locator(".total")).to_have_text("60 rollouts")
        (last := page.locator("tr.opens").last).scroll_into_view_if_needed()
        assert (scrolled := page.evaluate("scrollY")) > 500
        last.click()
        expect(page.locator("article").first).to_be_visible()
        page.go_back()
        expect(page.locator(".total")).to_have_text("60 rollouts")
        assert page.evaluate("scrollY") == scrolled
        page.get_by_role("link", name="Overview").click()
        expect(page.locator(".stats")).to_be_visible()
        page.get_by_role("link", name="Rollouts", exact=True).click()
        expect(page.get_by_label("Min reward")).to_have_value("0.25")


def test_runs_whose_folders_have_one_name_look_different(web_browser, tmp_path):
    writers = [Writer(tmp_path / name) for name in ("base/out", "tuned/out", "other")]
    writers[2].commit([rollout(1, 0, 1.0)])
    with opened(web_browser, *writers) as page:
        visit(page, "rollouts", ".empty")
        expect(page.locator("header .tabs a")).to_have_text(["Abase/out", "Btuned/out", "Cother"])
        page.locator("header .tabs a").last.click()
        expect(page.locator(".total")).to_have_text("1 rollout")
