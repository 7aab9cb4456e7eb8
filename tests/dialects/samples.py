"""One conversation, written by hand in each dialect after the official SDKs' types."""

from rollout_farm.trace.messages import Image, Message, Text, Tool, ToolCall, Tools
from tests.dialects.wire import PNG, SCHEMA

TOOLS = Tools((Tool("look", "Looks.", SCHEMA),))
CALLS = (ToolCall("call_1", "look", '{"path": "é.png"}'), ToolCall("call_2", "look", "{}"))
HISTORY = [
    Message.of("system", "Be brief."),
    Message("user", (Text("What is this?"), Image("https://example.com/a.png"))),
    Message.of("assistant", "Looking.", reasoning="I should look.", tool_calls=CALLS),
    Message("tool", (Text("A picture:"), Image(PNG)), tool_call_id="call_1"),
    Message("tool", tool_call_id="call_2"),
    Message.of("user", "Go on."),
]

REQUESTS = {
    "chat": {
        "model": "m",
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "What is this?"},
                    {"type": "image_url", "image_url": {"url": "https://example.com/a.png", "detail": "low"}},
                ],
            },
            {
                "role": "assistant",
                "content": "Looking.",
                "reasoning_content": "I should look.",
                "provider_specific_fields": {"refusal": None},
                "tool_calls": [
                    {"id": call.id, "type": "function", "function": {"name": "look", "arguments": call.arguments}}
                    for call in CALLS
                ],
            },
            {
                "role": "tool",
                "tool_call_id": "call_1",
                "content": [{"type": "text", "text": "A picture:"}, {"type": "image_url", "image_url": {"url": PNG}}],
            },
            {"role": "tool", "tool_call_id": "call_2", "content": ""},
            {"role": "user", "content": "Go on."},
        ],
        "tools": [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "look"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": SCHEMA}},
        "temperature": 0.5,
        "top_p": 0.9,
        "max_completion_tokens": 64,
        "from_next_year": {"kept": [1]},
    },
    "responses": {
        "model": "m",
        "instructions": "Be brief.",
        "input": [
            {
                "role": "user",
                "content": [
                    {"type": "input_text", "text": "What is this?"},
                    {"type": "input_image", "image_url": "https://example.com/a.png", "detail": "low"},
                ],
            },
            {
                "type": "reasoning",
                "id": "rs_1",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": "I should look."}],
                "encrypted_content": None,
            },
            {
                "type": "message",
                "id": "msg_1",
                "role": "assistant",
                "status": "completed",
                "content": [{"type": "output_text", "text": "Looking.", "annotations": []}],
            },
            *({"type": "function_call", "call_id": c.id, "name": "look", "arguments": c.arguments} for c in CALLS),
            {
                "type": "function_call_output",
                "call_id": "call_1",
                "output": [{"type": "input_text", "text": "A picture:"}, {"type": "input_image", "image_url": PNG}],
            },
            {"type": "function_call_output", "call_id": "call_2", "output": ""},
            {"role": "user", "content": "Go on."},
        ],
        "tools": [{"type": "function", "name": "look", "description": "Looks.", "parameters": SCHEMA, "strict": None}],
        "tool_choice": {"type": "function", "name": "look"},
        "text": {"format": {"type": "json_schema", "name": "r", "schema": SCHEMA}},
        "temperature": 0.5,
        "top_p": 0.9,
        "max_output_tokens": 64,
        "from_next_year": {"kept": [1]},
    },
    "messages": {
        "model": "m",
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "What is this?"},
                    {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "I should look.", "signature": ""},
                    {"type": "text", "text": "Looking."},
                    {"type": "tool_use", "id": "call_1", "name": "look", "input": {"path": "é.png"}},
                    {"type": "tool_use", "id": "call_2", "name": "look", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "call_1",
                        "content": [
                            {"type": "text", "text": "A picture:"},
                            {
                                "type": "image",
                                "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="},
                            },
                        ],
                    },
                    {"type": "tool_result", "tool_use_id": "call_2", "is_error": True},
                    {"type": "text", "text": ""},
                    {"type": "text", "text": "Go on.", "cache_control": {"type": "ephemeral"}},
                ],
            },
        ],
        "tools": [{"name": "look", "description": "Looks.", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "look"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "temperature": 0.5,
        "top_p": 0.9,
        "max_tokens": 64,
        "from_next_year": {"kept": [1]},
    },
    "interactions": {
        "model": "m",
        "system_instruction": "Be brief.",
        "input": [
            {
                "type": "user_input",
                "content": [
                    {"type": "text", "text": "What is this?"},
                    {"type": "image", "uri": "https://example.com/a.png", "resolution": "low"},
                ],
            },
            {"type": "thought", "summary": [{"type": "text", "text": "I should look."}]},
            {"type": "model_output", "content": [{"type": "text", "text": "Looking.", "annotations": []}]},
            {"type": "function_call", "id": "call_1", "name": "look", "arguments": {"path": "é.png"}},
            {"type": "function_call", "id": "call_2", "name": "look", "arguments": {}},
            {
                "type": "function_result",
                "call_id": "call_1",
                "name": "look",
                "result": [
                    {"type": "text", "text": "A picture:"},
                    {"type": "image", "mime_type": "image/png", "data": "iVBORw0KGgo="},
                ],
            },
            {"type": "function_result", "call_id": "call_2", "result": "", "is_error": True},
            {"type": "user_input", "content": [{"type": "text", "text": "Go on."}]},
        ],
        "tools": [{"type": "function", "name": "look", "description": "Looks.", "parameters": SCHEMA}],
        "response_format": {"type": "text", "mime_type": "application/json", "schema": SCHEMA},
        "generation_config": {
            "tool_choice": {"allowed_tools": {"mode": "any", "tools": ["look"]}},
            "thinking_level": "low",
            "temperature": 0.5,
            "top_p": 0.9,
            "max_output_tokens": 64,
        },
        "from_next_year": {"kept": [1]},
    },
    "gemini": {
        "systemInstruction": {"role": "user", "parts": [{"text": "Be brief."}]},
        "contents": [
            {
                "parts": [
                    {"text": "What is this?"},
                    {"fileData": {"mimeType": "image/png", "fileUri": "https://example.com/a.png"}},
                ]
            },
            {"role": "model", "parts": [{"text": "I should look.", "thought": True}, {"text": "Look"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "ing."},
                    {
                        "functionCall": {"id": "call_1", "name": "look", "args": {"path": "é.png"}},
                        "thoughtSignature": "skip_thought_signature_validator",
                    },
                    {"function_call": {"id": "call_2", "name": "look"}},
                ],
            },
            {
                "role": "user",
                "parts": [
                    {
                        "functionResponse": {
                            "name": "look",
                            "response": {"output": "A picture:"},
                            "parts": [{"inline_data": {"mime_type": "image/png", "data": "iVBORw0KGgo"}}],
                        }
                    },
                    {"functionResponse": {"id": "call_2", "name": "look", "response": {}}},
                    {"text": "Go on."},
                ],
            },
        ],
        "tools": [
            {"functionDeclarations": [{"name": "look", "description": "Looks.", "parametersJsonSchema": SCHEMA}]}
        ],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["look"]}},
        "generationConfig": {
            "responseMimeType": "application/json",
            "responseSchema": {
                "type": "OBJECT",
                "properties": {"path": {"type": "STRING"}, "all": {"type": "BOOLEAN"}},
            },
            "temperature": 0.5,
            "topP": 0.9,
            "maxOutputTokens": 64,
        },
        "from_next_year": {"kept": [1]},
    },
}

# A provider's reply that the token limit cut off inside a call's arguments, whole and as a stream.
CUT = '{"path": "a'
CUT_MESSAGE = Message.of("assistant", "On it.", reasoning="Hm.", tool_calls=(ToolCall("c1", "look", CUT),))
_CHAT_USAGE = {"prompt_tokens": 120, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 100}}
_ITEMS = [
    {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]},
    {"type": "message", "id": "m_1", "role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
    {"type": "function_call", "id": "f_1", "call_id": "c1", "name": "look", "arguments": CUT, "status": "novel"},
]
_MESSAGES_USAGE = {"input_tokens": 20, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 100}
_INTERACTIONS_USAGE = {"total_input_tokens": 120, "total_cached_tokens": 100, "total_output_tokens": 5}
_PARTS = [
    {"text": "Hm.", "thought": True},
    {"text": "On "},
    {"text": "it."},
    {"functionCall": {"id": "c1", "name": "look", "args": {"_malformed_arguments": CUT}}},
]
REPLIES = {
    "gemini": {
        "responseId": "theirs",
        "candidates": [{"content": {"role": "model", "parts": _PARTS}, "finishReason": "MAX_TOKENS"}],
        "usageMetadata": {
            "promptTokenCount": 120,
            "cachedContentTokenCount": 100,
            "candidatesTokenCount": 5,
            "thoughtsTokenCount": 2,
        },
    },
    "chat": {
        "id": "theirs",
        "choices": [
            {
                "finish_reason": "length",
                "message": {
                    "role": "assistant",
                    "content": "On it.",
                    "reasoning": "Hm.",
                    "tool_calls": [{"id": "c1", "type": "function", "function": {"name": "look", "arguments": CUT}}],
                },
            }
        ],
        "usage": _CHAT_USAGE,
    },
    "responses": {
        "id": "theirs",
        "status": "incomplete",
        "incomplete_details": {"reason": "max_output_tokens"},
        "output": _ITEMS,
        "usage": {"input_tokens": 120, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 100}},
    },
    "messages": {
        "id": "theirs",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": ""},
            {"type": "text", "text": "On it."},
            {"type": "tool_use", "id": "c1", "name": "look", "input": {"_malformed_arguments": CUT}},
        ],
        "stop_reason": "max_tokens",
        "usage": {**_MESSAGES_USAGE, "output_tokens": 7},
    },
    "interactions": {
        "id": "theirs",
        "status": "incomplete",
        "steps": [
            {"type": "user_input", "content": [{"type": "text", "text": "Hello"}]},
            {"type": "thought", "summary": [{"type": "text", "text": "Hm."}]},
            {"type": "model_output", "content": [{"type": "text", "text": "On it."}]},
            {"type": "function_call", "id": "c1", "name": "look", "arguments": {"_malformed_arguments": CUT}},
        ],
        "usage": {**_INTERACTIONS_USAGE, "total_thought_tokens": 2},
    },
}


def _chunk(delta, finish=None):
    return {"id": "theirs", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}], "usage": None}


def _block(index, block, kind, key, *pieces):
    yield {"type": "content_block_start", "index": index, "content_block": block}
    for piece in pieces:
        yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: piece}}
    yield {"type": "content_block_stop", "index": index}


def _step(index, step, *deltas):
    yield {"event_type": "step.start", "index": index, "step": step}
    for delta in deltas:
        yield {"event_type": "step.delta", "index": index, "delta": delta}
    yield {"event_type": "step.stop", "index": index}


# The events before the reply counts as finished, and those from then on.
STREAMS = {
    "gemini": (
        [{"candidates": [{"content": {"role": "model", "parts": [part]}}]} for part in _PARTS],
        [{**REPLIES["gemini"], "candidates": [{"content": {"parts": [{"text": ""}]}, "finishReason": "MAX_TOKENS"}]}],
    ),
    "chat": (
        [
            _chunk({"role": "assistant", "reasoning": "Hm."}),
            _chunk({"content": "On "}),
            _chunk({"content": "it."}),
            _chunk({"tool_calls": [{"index": 0, "id": "c1", "function": {"name": "look", "arguments": CUT[:4]}}]}),
            _chunk({"tool_calls": [{"index": 0, "function": {"arguments": CUT[4:]}}]}),
        ],
        [_chunk({}, "length"), {"id": "theirs", "choices": [], "usage": _CHAT_USAGE}, "[DONE]"],
    ),
    "responses": (
        [
            {"type": "response.created", "response": {"id": "theirs", "status": "in_progress"}},
            {"type": "response.from_next_year"},
            *({"type": "response.output_item.done", "output_index": n, "item": i} for n, i in enumerate(_ITEMS)),
        ],
        [{"type": "response.incomplete", "response": {**REPLIES["responses"], "output": []}}],
    ),
    "messages": (
        [
            {"type": "message_start", "message": {"id": "theirs", "content": [], "usage": _MESSAGES_USAGE}},
            {"type": "ping"},
            *_block(0, {"type": "thinking", "thinking": ""}, "thinking_delta", "thinking", "H", "m."),
            *_block(1, {"type": "text", "text": ""}, "text_delta", "text", "On ", "it."),
            *_block(
                2,
                {"type": "tool_use", "id": "c1", "name": "look", "input": {}},
                "input_json_delta",
                "partial_json",
                CUT[:4],
                CUT[4:],
            ),
        ],
        [
            {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": 7}},
            {"type": "message_stop"},
        ],
    ),
    "interactions": (
        [
            {"event_type": "interaction.created", "interaction": {"id": "theirs", "status": "in_progress"}},
            {"event_type": "interaction.status_update", "interaction_id": "theirs", "status": "in_progress"},
            *_step(
                0,
                {"type": "thought"},
                *({"type": "thought_summary", "content": {"type": "text", "text": text}} for text in ("H", "m.")),
            ),
            *_step(
                1,
                {"type": "model_output", "content": [{"type": "text", "text": "On "}]},
                {"type": "text", "text": "it."},
                {"type": "text_annotation_delta", "annotations": []},
            ),
            *_step(
                2,
                {"type": "function_call", "id": "c1", "name": "look", "arguments": {}},
                *({"type": "arguments_delta", "arguments": piece} for piece in (CUT[:4], CUT[4:])),
            ),
        ],
        [{"event_type": "interaction.completed", "interaction": {**REPLIES["interactions"], "steps": None}}, "[DONE]"],
    ),
}
