from functools import partial

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
from shop import QUESTION, Count, report, stock


def run(model, base_url, api_key, **options):
    # Tracing would upload the run to OpenAI.
    config = RunConfig(model_provider=OpenAIProvider(base_url=base_url, api_key=api_key), tracing_disabled=True)
    return Runner.run_sync(Agent("clerk", model=model, **options), QUESTION, run_config=config).final_output


tools = partial(run, tools=[function_tool(stock)])
report(tools=tools, schema=partial(run, output_type=Count), both=partial(tools, output_type=Count))
