"""The tutorial's scripted model. It can learn an answer only from the prompt, the tool or the sandbox."""

import json
import re

PYTHON = {"units": sum, "orders were": len, "largest": max}
SQL = {"units": "SUM(quantity)", "orders were": "COUNT(*)", "largest": "MAX(quantity)"}
AWK = {"units": "n += $2", "orders were": "n += 1", "largest": "if ($2 + 0 > n) n = $2 + 0"}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def script(prompt):
    text = prompt.text
    kind, item = re.search(r"(units|orders were|largest)[a-z ]* '(\w+)'", text).groups()
    results = re.findall(r"<tool_response>(.*?)</tool_response>", text, re.DOTALL)
    if "orders.csv" in text:
        work = f"""awk -F, '$1 == "{item}" {{ {AWK[kind]} }} END {{ print n }}' orders.csv > answer.txt"""
        return call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT" if results else work)
    is_careless = prompt.sampling.seed % 2
    if listed := [int(quantity) for quantity in re.findall(rf"^{item}: (\d+)", text, re.MULTILINE)]:
        return "I lost count." if is_careless else f"It is {PYTHON[kind](listed)}."
    if results:
        return "I lost count." if is_careless else f"The database says {results[-1]}."
    column = "item" if "orders(item, quantity)" in text else "product"
    return call("sql", query=f"SELECT {SQL[kind]} FROM orders WHERE {column} = '{item}'")
