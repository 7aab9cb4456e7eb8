import os
from functools import partial

from pydantic_ai import Agent
from shop import QUESTION, Count, report, stock


def run(model, base_url, api_key, **options):
    os.environ.update(OPENAI_BASE_URL=base_url, OPENAI_API_KEY=api_key)
    return Agent(f"openai:{model}", **options).run_sync(QUESTION).output


tools = partial(run, tools=[stock])
report(tools=tools, schema=partial(run, output_type=Count), both=partial(tools, output_type=Count))
