"""From a reply to a response, whole or as events."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from rollout_farm.dialects.base import Reply, Request, StreamWriter
from rollout_farm.dialects.reading import Json
from rollout_farm.dialects.refusals import openai_error
from rollout_farm.dialects.responses.items import assistant_items
from rollout_farm.dialects.writing import named_event
from rollout_farm.errors import ApiError

_INCOMPLETE = {"length": "max_output_tokens", "refusal": "content_filter"}
_ID_PREFIX = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
_CALL_TEXT = {"function_call": "arguments", "custom_tool_call": "input"}


def output_items(request: Request, id: str, reply: Reply) -> list[Json]:
    status = "incomplete" if reply.finish in _INCOMPLETE else "completed"
    output = assistant_items(reply.message, request.quirks.origins)
    for index, item in enumerate(output):
        if item["type"] == "message" and (phase := reply.phases.get(item["content"][0]["text"])):
            item["phase"] = phase
        if "id" not in item:
            item["id"] = f"{_ID_PREFIX.get(item['type'], 'item')}_{id.removeprefix('resp_')}_{index}"
            if item["type"] != "reasoning":
                item.setdefault("status", status if index == len(output) - 1 else "completed")
    return output


def finished_response(request: Request, id: str, reply: Reply) -> Json:
    reason, usage = _INCOMPLETE.get(reply.finish), reply.usage
    return {
        **_response(request, id, "incomplete" if reason else "completed"),
        "incomplete_details": reason and {"reason": reason},
        "output": output_items(request, id, reply),
        "usage": {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "cache_write_tokens": usage.cache_write_tokens,
            },
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.input_tokens + usage.output_tokens,
        },
    }


def _response(request: Request, id: str, status: str) -> Json:
    return {
        "id": id,
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": status,
        "error": None,
        "incomplete_details": None,
        "output": [],
        "previous_response_id": request.quirks.previous_id,
        "parallel_tool_calls": True,
        "tool_choice": request.tool_choice,
        # Required, but repeating the list would add tens of kilobytes to every heartbeat.
        "tools": [],
    }


class ResponsesStream(StreamWriter):
    def __init__(self, request: Request, id: str) -> None:
        super().__init__(request, id)
        self._pending = _response(request, id, "in_progress")
        self._sequence = itertools.count()

    def open(self) -> bytes:
        return self._event("response.created", response=self._pending) + self.heartbeat()

    def heartbeat(self) -> bytes:
        # Unlike `ping`, this is an event that typed clients know.
        return self._event("response.in_progress", response=self._pending)

    def reply(self, reply: Reply) -> bytes:
        response = {**finished_response(self._request, self._id, reply), "created_at": self._pending["created_at"]}
        events = [event for index, item in enumerate(response["output"]) for event in self._item(index, item)]
        return b"".join([*events, self._event(f"response.{response['status']}", response=response)])

    def error(self, error: ApiError) -> bytes:
        """The SDKs raise on the first event. Codex reads the second, and retries unless it knows the code."""
        body = openai_error(error)["error"]
        final = "server_error" if error.kind == "unavailable" else "invalid_prompt"
        code = body["code"] if error.kind in ("overflow", "rate_limited") else final
        failed = {**self._pending, "status": "failed", "error": {"code": code, "message": body["message"]}}
        first = self._event("error", code=body["code"], message=body["message"], param=error.param, error=body)
        return first + self._event("response.failed", response=failed)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return named_event(name, sequence_number=next(self._sequence), **fields)

    def _item(self, index: int, item: Json) -> Iterator[bytes]:
        kind = item["type"]
        where = {"item_id": item["id"], "output_index": index}

        def added(**empty: Any) -> bytes:
            status = {"status": "in_progress"} if "status" in item else {}
            return self._event("response.output_item.added", output_index=index, item={**item, **status, **empty})

        if kind == "message":
            yield added(content=[])
            yield from self._text("content_part", "output_text", item["content"][0], {**where, "content_index": 0})
        elif kind == "reasoning":
            yield added(summary=[])
            for part in item["summary"]:
                place = {**where, "summary_index": 0}
                yield from self._text("reasoning_summary_part", "reasoning_summary_text", part, place)
        elif key := _CALL_TEXT.get(kind):
            yield added(**{key: ""})
            yield self._event(f"response.{kind}_{key}.delta", **where, delta=item[key])
            yield self._event(f"response.{kind}_{key}.done", **where, name=item["name"], **{key: item[key]})
        else:
            yield added()
        yield self._event("response.output_item.done", output_index=index, item=item)

    def _text(self, part_name: str, text_name: str, part: Json, where: Json) -> Iterator[bytes]:
        extra: Json = {"logprobs": []} if text_name == "output_text" else {}
        yield self._event(f"response.{part_name}.added", **where, part={**part, "text": ""})
        yield self._event(f"response.{text_name}.delta", **where, **extra, delta=part["text"])
        yield self._event(f"response.{text_name}.done", **where, **extra, text=part["text"])
        yield self._event(f"response.{part_name}.done", **where, part=part)
