import json
from functools import partial

import litellm
from shop import QUESTION, Count, report, stock

PARAMETERS = {"type": "object", "properties": {"fruit": {"type": "string"}}, "required": ["fruit"]}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": stock.__doc__, "parameters": PARAMETERS}}]


def run(model, **options):
    messages = [{"role": "user", "content": QUESTION}]
    while (reply := litellm.completion(f"openai/{model}", messages, **options).choices[0].message).tool_calls:
        messages.append(reply)
        for call in reply.tool_calls:
            result = stock(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return Count.model_validate_json(reply.content) if "response_format" in options else reply.content


tools = partial(run, tools=TOOLS)
report(tools=tools, schema=partial(run, response_format=Count), both=partial(tools, response_format=Count))
