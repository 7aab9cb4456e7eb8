from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from shop import QUESTION, Count, report, stock

ASKED = {"messages": [{"role": "user", "content": QUESTION}]}


def tools(**job):
    return create_agent(ChatOpenAI(**job), [stock]).invoke(ASKED)["messages"][-1].text


def schema(**job):
    return ChatOpenAI(**job).with_structured_output(Count).invoke(QUESTION)


def both(**job):
    return create_agent(ChatOpenAI(**job), [stock], response_format=Count).invoke(ASKED)["structured_response"]


report(tools=tools, schema=schema, both=both)
