"""With every family's template, what we force leads to a call or an answer. ALL_TEMPLATES=1 takes all of trl's."""

from array import array

import pytest

from rollout_farm.tokens.base import shared
from rollout_farm.trace.calls import Thinking
from rollout_farm.trace.messages import Tool, Tools
from tests.tokens import census, test_families, test_templates
from tests.tokens.real_templates import NO_TOOLS, TOOLS, Model, assistant, user

pytestmark = pytest.mark.heavy
NAMES = sorted({*test_templates.FORMATS, *test_families.FORMATS, *filter(census.shows_tools, test_families.EVERY)})
ANSWER, NOTHING = '{"answer": 42}', array("i")
TWO_TOOLS = Tools((*TOOLS.items, Tool("python", "Run code.", TOOLS.items[0].parameters)))


def beginnings(model, tools):
    """The renderer, the opener, the reply so far and its reasoning, for each way in which a reply can begin."""
    for enabled in (True, False):
        renderer = model.renderer.with_args(model.renderer.switches(Thinking(enabled)).template_args)
        leads, opener = renderer.leads, renderer.render([user("Go.")], tools).opener
        yield renderer, opener, NOTHING, ""
        if leads.reasoning(opener, NOTHING) != "absent":
            thought = leads.prefill(opener, assistant(reasoning="Hm."))
            assert leads.reasoning(opener, thought) == "open"
            assert leads.reasoning(opener, thought + leads.to_close()) == "closed"
            yield renderer, opener, thought, "Hm."
            yield renderer, opener, thought + leads.to_close(), "Hm."


@pytest.mark.parametrize("name", NAMES)
def test_a_lead_is_read_back_as_the_start_of_the_answer_or_the_call(templated, name):
    model = templated(name)
    tools = TWO_TOOLS if model.renderer.supports_tools else NO_TOOLS
    for renderer, opener, ids, reasoning in beginnings(model, tools):
        reply = renderer.parse(opener, ids + renderer.leads.to_answer(opener, ids) + model.sample(ANSWER), tools)
        assert (reply.reasoning, reply.text.strip(), reply.tool_calls) == (reasoning, ANSWER, ())
        if tools:
            leads = renderer.leads.to_calls(opener, ids, ["bash", "python"])
            reply = renderer.parse(opener, ids + leads[1], tools)
            assert (reply.reasoning, reply.text, [c.name for c in reply.tool_calls]) == (reasoning, "", ["python"])
            assert "bash" not in renderer.decode(shared(leads))


def lead_to_bash(model):
    renderer = model.renderer
    return renderer.decode(renderer.leads.to_calls(renderer.render([user("Go.")], TOOLS).opener, NOTHING, ["bash"])[0])


def test_a_lead_ends_the_name(templated):
    assert lead_to_bash(templated("lfm2")).endswith("[bash(")


def test_the_model_numbers_its_own_call_where_the_template_prints_ids(templated, tmp_path):
    folder = templated("moonshotai-Kimi-K2").folder
    template = (folder / "chat_template.jinja").read_text().replace("{{ formatted_id }}", "{{ tool_call['id'] }}")
    (file := tmp_path / "template.jinja").write_text(template)
    assert lead_to_bash(Model(folder, chat_template=file)).endswith("functions.bash:")
