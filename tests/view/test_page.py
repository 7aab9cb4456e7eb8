import pytest
from playwright.sync_api import expect

from rollout_farm.store.labels import read_labels
from rollout_farm.store.manifest import write_summary
from tests.view.browsing import opened, visit
from tests.view.runs import MARKUP, Writer, hostile_run, rollout

pytestmark = pytest.mark.heavy

SHOWN = f"{MARKUP}\\u001b[2J\\u202e"


def test_hostile_text_stays_text_on_every_page(web_browser, tmp_path, model_folder):
    runs = hostile_run(tmp_path / "<i id=planted>", model_folder), hostile_run(tmp_path / "b", model_folder, 0.0)
    with opened(web_browser, *runs) as page:
        for address, selector in {
            "overview": ".chart",
            "rollouts": ".group",
            "compare": ".swing",
            "trace?id=failed": "pre.error",
            "review": ".wide",
            "trace?id=first&view=tokens": ".token",
            "trace?id=first&queue=1": ".reasoning",
        }.items():
            visit(page, address, selector)
            assert SHOWN in page.locator("main").text_content()
            assert page.locator("#planted, body script, [onerror]").count() == 0
        page.wait_for_load_state()
        assert page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)") == [24]
        expect(page.get_by_text("An image that is not loaded")).to_have_count(2)
        assert page.evaluate("typeof planted") == "undefined"

        visit(page, "compare", ".swing")
        page.locator("td a").last.click()
        expect(page.locator(".reward")).to_have_text(["0.00", "0.00", "–"])  # noqa: RUF001


def test_the_overview_shows_the_tasks_set_aside_beside_the_score(web_browser, tmp_path):
    (writer := Writer(tmp_path)).commit([pair := rollout(1, 0, 1.0)])
    taskset = pair[0].identity.taskset
    counts = {"taskset": taskset, "tasks": 89, "refused_tasks": 8, "broken_tasks": 1}
    odd = {"taskset": taskset, "task_id": "odd", "evidence": MARKUP, "refused": True}
    write_summary(writer.folder, {"state": "finished", "results": [counts], "set_aside": [odd]})
    with opened(web_browser, writer) as page:
        visit(page, "overview", ".stats")
        expect(page.locator(".stat").first).to_contain_text("of 1 scored, 9 tasks set aside")
        expect(page.locator("tr.opens").first).to_contain_text("80 of 89")
        page.get_by_text("List 1 task").click()
        expect(page.locator("details[open] td")).to_have_text([taskset, "odd", "refused", MARKUP])


def test_a_trace_shows_its_branches_rewrites_judges_and_tokens(web_browser, tmp_path, model_folder):
    with opened(web_browser, hostile_run(tmp_path, model_folder)) as page:
        visit(page, "trace?id=first", ".graph")
        expect(page.locator(".graph circle")).to_have_count(7)
        expect(page.locator(".graph nav [aria-current]")).to_contain_text("rewritten")
        expect(page.locator(".cause")).to_contain_text("a rule replaced a reply")
        expect(page.locator("article").nth(1).locator(".remark")).to_contain_text("because")
        expect(page.locator(".call dd")).to_have_text("ls\npwd")
        for words in ("the agent", f"evidence {SHOWN}", "3 times", f"cause {SHOWN}", f"traceback {SHOWN}"):
            expect(page.locator("aside")).to_contain_text(words)
        page.get_by_text("Before the rewrite").click()
        expect(page.locator("details[open]")).to_contain_text(f"rm {MARKUP}")
        page.locator("article[data-role=tool] summary").click()
        expect(page.locator("article[data-role=tool] details[open]")).to_contain_text("x" * 2000)

        page.keyboard.press("t")
        for paint in ("loss", "no-loss"):  # The first reply takes its loss in the other branch.
            expect(page.locator(f"pre [data-paint={paint}]").first).to_be_visible()
            assert "".join(page.locator(f"pre [data-paint={paint}]").all_text_contents()) == f"{MARKUP} é"
        page.get_by_role("link", name="Policy version").click()
        expect(page.locator(".key .token")).to_have_text(["version 0", "version 1", "context"])
        page.get_by_role("link", name="Logprob").click()
        expect(page.locator("pre [data-paint=logprob]").first).to_be_visible()

        page.locator(".attempts a").last.click()
        expect(page.locator(".title code")).to_have_text("judge")
        expect(page.locator(".labelling")).to_have_count(0)


def test_labelling_walks_through_the_queue(web_browser, tmp_path, model_folder):
    writer = hostile_run(tmp_path, model_folder)
    with opened(web_browser, writer) as page:
        visit(page, "review", ".wide")
        page.keyboard.press("j")
        page.keyboard.press("Enter")
        page.get_by_label("Note").fill(MARKUP)
        page.get_by_role("button", name="Hack").click()
        expect(page.locator(".title code")).to_have_text("second")
        page.keyboard.press("G")
        expect(page.locator(".total")).to_have_text("0 traces to review, 2 labelled")
        expect(page.get_by_role("row", name="(taskset)")).to_contain_text("50%")
        visit(page, "rollouts?label=hack", ".rollouts")
        page.locator("tr.opens").click()
        expect(page.get_by_role("button", pressed=True)).to_have_text("Hack")
        expect(page.get_by_label("Note")).to_have_value(MARKUP)
    stored = {id: (label.grade, label.note) for id, label in read_labels(writer.folder).items()}
    assert stored == {"first": ("hack", MARKUP), "second": ("good", "")}


def test_the_list_follows_a_live_run_and_is_worked_by_keyboard(web_browser, tmp_path):
    writer = Writer(tmp_path)
    with opened(web_browser, writer) as page:
        visit(page, "rollouts", ".empty")
        writer.commit([rollout(task, member, task / 40, f"Said {task}.") for task in range(40) for member in (0, 1)])
        expect(page.locator(".total")).to_have_text("80 rollouts")
        page.keyboard.press("]")
        expect(page.locator("tr.opens")).to_have_count(30)
        page.keyboard.press("/")
        page.keyboard.type("said 7.\n")
        expect(page.locator(".total")).to_have_text("2 rollouts")
        page.reload()
        expect(page.locator(".group a")).to_have_text("7")
        expect(page.get_by_role("searchbox")).to_have_value("said 7.")
