import pytest

from rollout_farm.store.commits import Commit
from rollout_farm.store.events import GroupsDropped, OfferAccepted, OfferRefused, RunAgain, from_note, to_note
from rollout_farm.store.state import JournalState


@pytest.mark.parametrize(
    ("event", "note"),
    [
        (GroupsDropped({"g": "stale"}), {"dropped": {"g": "stale"}}),
        (RunAgain(("t",)), {"run_again": ["t"]}),
        (OfferAccepted(0, 1), {"offer": 0, "version": 1}),
        (OfferAccepted(2, 1, True, True), {"offer": 2, "version": 1, "restored": True, "adapter": True}),
        (OfferRefused(3, "why"), {"offer": 3, "refused": "why"}),
    ],
)
def test_each_event_keeps_its_stored_form(event, note):
    assert to_note([event]) == note
    assert list(from_note(note | {"unknown": 1})) == [event]


def test_the_fold_keeps_the_offers_that_a_resume_may_have_to_load():
    answers = [
        OfferAccepted(0, 1),
        OfferAccepted(1, 2, adapter=True),
        OfferRefused(2, "no such folder"),
        OfferAccepted(3, 3, adapter=True),
        OfferAccepted(4, 3),  # The trainer has restarted, and is catching up.
    ]
    state = JournalState()
    for number, answer in enumerate(answers):
        state.committed(Commit(number, note=to_note([answer])))
    assert (state.version, state.offers_answered, state.accepted_offers) == (3, 5, [0, 3])
