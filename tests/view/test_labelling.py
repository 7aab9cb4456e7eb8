"""Labels are neither lost nor made by accident."""

import shutil
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from rollout_farm.store.folder import RunFolder
from rollout_farm.store.labels import Labels, login_name, read_labels
from tests.view.browsing import held_back, opened, visit
from tests.view.runs import MARKUP, Writer, rollout
from tests.view.traces import hundred_turns, scored

pytestmark = pytest.mark.heavy

FIRST, SECOND, THIRD = (f"{task}-0.1.main" for task in "abc")


@pytest.fixture
def writer(tmp_path):
    return doubted(tmp_path)


def doubted(path):
    """Three traces that passed with no word, and so are in the queue."""
    (writer := Writer(path)).commit([rollout(task, 0, 1.0, "", rewards={"own": 1.0}) for task in "abc"])
    return writer


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def expect_grade(page, *names):
    expect(page.get_by_role("button", pressed=True)).to_have_text(list(names))


def label(page, name):
    button(page, name).click()
    expect_grade(page, name)
    expect(button(page, name)).to_be_enabled()


def every_change(writer):
    return [(each.trace_id, each.grade, each.note) for each in Labels(writer.folder).refresh().files.values()]


def test_a_note_survives_a_change_of_grade_and_can_be_edited_and_a_removal_undone(web_browser, writer):
    with opened(web_browser, writer) as page:
        visit(page, f"trace?id={FIRST}", ".labelling")
        page.get_by_label("Note").fill("Why")
        label(page, "Good")
        page.reload()
        label(page, "Bad")
        expect(button(page, "Save note")).to_be_hidden()
        expect(page.get_by_label("Note")).to_have_value("Why")
        page.get_by_label("Note").fill(written := "Why not")
        button(page, "Save note").click()
        expect(page.get_by_text("History: 3 changes")).to_be_visible()
        button(page, "Remove").click()
        expect_grade(page)
        assert read_labels(writer.folder) == {}
        button(page, "Undo").click()
        expect_grade(page, "Bad")
        expect(page.get_by_label("Note")).to_have_value(written)
    changes = [("good", "Why"), ("bad", "Why"), ("bad", written), (None, ""), ("bad", written)]
    assert every_change(writer) == [(FIRST, *each) for each in changes]


def test_a_double_click_and_a_held_key_give_one_label_which_can_be_undone(web_browser, writer):
    with opened(web_browser, writer) as page:
        visit(page, f"trace?id={FIRST}&queue=1", ".labelling")
        button(page, "Hack").click()
        expect(page.locator(".title code")).to_have_text(SECOND)
        button(page, "Hack").hover()
        page.mouse.down(click_count=2)  # The second half of a double click, after the next trace has come.
        page.mouse.up(click_count=2)

        page.get_by_label("Note").fill("Unsure")
        page.keyboard.press("Escape")
        with held_back(page, "label"):
            page.keyboard.press("B")
            page.keyboard.down("G")
        expect(page.locator(".title code")).to_have_text(THIRD)
        page.keyboard.down("G")  # It is still held, so this is a repeat.
        page.keyboard.up("G")

        page.keyboard.press("U")
        expect(page.locator(".title code")).to_have_text(SECOND)
        expect_grade(page)
        expect(page.get_by_label("Note")).to_have_value("Unsure")
    assert every_change(writer) == [(FIRST, "hack", ""), (SECOND, "bad", "Unsure"), (SECOND, None, "")]


def test_buttons_that_are_drawn_while_a_label_is_being_stored_are_disabled(web_browser, writer):
    with opened(web_browser, writer) as page:
        visit(page, f"trace?id={FIRST}", ".labelling")
        with held_back(page, "label"):
            button(page, "Good").click()
            page.keyboard.press("r")
            expect(button(page, "Bad")).to_be_disabled()
        label(page, "Bad")
    assert every_change(writer) == [(FIRST, "good", ""), (FIRST, "bad", "")]


def test_halfway_down_a_trace_a_key_overwrites_nothing_and_a_draft_survives(web_browser, tmp_path):
    (writer := Writer(tmp_path)).commit([scored(hundred_turns()), rollout("task", 1, 0.0)])
    with opened(web_browser, writer) as page:
        visit(page, "trace?id=task-0.1.main&turn=50", ".labelling")
        page.get_by_label("Note").fill("A draft")
        page.get_by_role("link", name="Tokens").click()
        expect(page.locator(".tokens")).to_be_visible()
        expect(page.get_by_label("Note")).to_have_value("A draft")
        page.keyboard.press(".")
        expect(page.get_by_label("Note")).to_have_value("")
        page.go_back()
        page.reload()
        expect(page.get_by_label("Note")).to_have_value("A draft")

        visit(page, "trace?id=task-0.1.main&turn=50", ".said")
        label(page, "Hack")
        page.keyboard.press("G")
        expect(page.get_by_text("A key does not change a label")).to_be_in_viewport()
        assert page.evaluate("scrollY") > 1000
    assert every_change(writer) == [("task-0.1.main", "hack", "A draft")]


def test_two_people_see_each_others_labels_on_a_run_in_s3_and_review_lists_them(web_browser, in_s3):
    writer = doubted(in_s3)
    with opened(web_browser, writer) as one, opened(web_browser, writer) as other:
        for page, name, grade in ((one, "first", "Good"), (other, "second", "Hack")):
            visit(page, f"trace?id={FIRST}", ".labelling")
            page.get_by_label("Your name").fill(name)
            page.get_by_label("Note").fill(f"{MARKUP} of the {name}")
            label(page, grade)
        for page, name, grade in ((one, "second", "hack"), (other, "first", "good")):
            expect(page.locator(".others :is(.chip, b, .text)")).to_have_text([grade, name, f"{MARKUP} of the {name}"])
        expect_grade(one, "Good")

        visit(one, "review", ".wide")
        one.get_by_role("link", name="Labelled").click()
        expect(one.locator("tr.opens .given b")).to_have_text(["first", "second"])
        one.locator("tr.opens a").click()
        expect(one.locator(".title code")).to_have_text(FIRST)
    assert (read_labels(writer.folder)[FIRST].by, len(every_change(writer))) == ("second", 2)


def test_a_label_that_the_page_has_not_seen_is_not_replaced_under_the_same_name(web_browser, writer):
    with opened(web_browser, writer) as page, page.context.new_page() as late:
        for each in (page, late):
            visit(each, f"trace?id={FIRST}", ".labelling")
        with held_back(late, "standing"):
            label(page, "Good")
            with late.expect_response("**/api/label?*"):
                button(late, "Bad").click()
        expect(late.locator(".labelling .error")).to_contain_text(f"{login_name()} has just labelled this trace good")
        expect_grade(late, "Good")
    assert every_change(writer) == [(FIRST, "good", "")]


def test_a_label_of_the_first_release_opens_and_keeps_its_note(web_browser, tmp_path, pytestconfig):
    folder = RunFolder(shutil.copytree(pytestconfig.rootpath / "tests/store/format-1", tmp_path / "run"))
    (id,) = read_labels(folder)
    with opened(web_browser, SimpleNamespace(folder=folder)) as page:
        visit(page, f"trace?id={id}", ".labelling")
        expect_grade(page, "Good")
        label(page, "Bad")
    (stored,) = Labels(folder).refresh().held(id)
    assert (stored.grade, stored.note, stored.by) == ("bad", "A scripted label.", login_name())
