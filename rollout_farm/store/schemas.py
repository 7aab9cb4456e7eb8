"""Every column that we store, declared once. docs/run-format.md says what each means."""

import pyarrow as pa

from rollout_farm.store.format import CHECKED_FORMAT

_TEXT, _INT, _LONG, _REAL, _FLAG = pa.string(), pa.int32(), pa.int64(), pa.float64(), pa.bool_()
_BYTES = pa.large_binary()
_INTS, _FLOATS, _MASK = pa.list_(_INT), pa.list_(pa.float32()), pa.list_(_FLAG)
_NUMBERS = pa.map_(_TEXT, _REAL)


def _struct(**fields: pa.DataType) -> pa.DataType:
    return pa.struct(fields)


def _records(**fields: pa.DataType) -> pa.DataType:
    return pa.list_(pa.struct(fields))


def _schema(table: str, **fields: pa.DataType) -> pa.Schema:
    return pa.schema(fields, metadata={"format": str(CHECKED_FORMAT), "table": table})


_IDENTITY = {
    "trace_id": _TEXT,
    "rollout_id": _TEXT,
    "attempt": _INT,
    "group_id": _TEXT,
    "task_id": _TEXT,
    "task_digest": _TEXT,
    "taskset": _TEXT,
    "harness": _TEXT,
    "agent": _TEXT,
}
_PARENT = {"parent": _TEXT, "parent_turn": _INT}
_USAGE = _struct(input_tokens=_LONG, output_tokens=_LONG, cached_tokens=_LONG, cache_write_tokens=_LONG)

SCORES = _schema(
    "scores",
    **_IDENTITY,
    **_PARENT,
    status=_TEXT,
    reward=_REAL,
    rewards=_NUMBERS,
    metrics=_NUMBERS,
    stop=_TEXT,
    error=_TEXT,
    component=_TEXT,
    retry=_FLAG,
    timing=_NUMBERS,
    logs=pa.map_(_TEXT, _TEXT),
    receipt=_struct(
        file=_TEXT,
        num_turns=_INT,
        input_tokens=_LONG,
        output_tokens=_LONG,
        malformed_calls=_INT,
        branch_tokens=_INTS,
        branch_loss_tokens=_INTS,
        policy_start=_LONG,
        policy_end=_LONG,
        untrainable=_TEXT,
        behaviour=_NUMBERS,
        side_calls=_INT,
        last_reply_cut=_FLAG,
        replayed_calls=_INT,
        replayed_tokens=_LONG,
        expert_bytes=_LONG,
        model=_TEXT,
        paid=_USAGE,
    ),
    verdicts=_records(
        judge=_TEXT,
        model=_TEXT,
        question=_TEXT,
        value=_REAL,
        reason=_TEXT,
        turn=_INT,
        input_tokens=_LONG,
        output_tokens=_LONG,
    ),
    trainable=_FLAG,
    flagged=_FLAG,
    lead=_FLAG,
    blame=_struct(on=_TEXT, evidence=_TEXT),
    mishaps=_records(kind=_TEXT, cause=_TEXT, traceback=_TEXT, count=_INT, broken_tool=_TEXT),
    tools_returned=pa.list_(_TEXT),
    floored=_FLAG,
    node=_TEXT,
    turn_rewards=_records(name=_TEXT, turn=_INT, value=_REAL, weight=_REAL),
    artifacts=pa.map_(_TEXT, _BYTES),
    weights=_NUMBERS,
    answer=_TEXT,
)
BULKY = frozenset({"logs", "artifacts"})
"""Most of a score file's bytes. They are read only when asked for, and no checkpoint copies them."""

TRACES = _schema(
    "traces",
    **_IDENTITY,
    **_PARENT,
    stop=_TEXT,
    history=_TEXT,
    untrainable=_TEXT,
    num_turns=_INT,
    num_branches=_INT,
    last_reply=_TEXT,
    messages=_records(
        role=_TEXT,
        content=_records(type=_TEXT, text=_TEXT, image=_INT, dialect=_TEXT, kind=_TEXT, json=_TEXT),
        reasoning=_TEXT,
        tool_calls=_records(id=_TEXT, name=_TEXT, arguments=_TEXT),
        tool_call_id=_TEXT,
        signature=_TEXT,
    ),
    images=_records(url=_TEXT, data=_BYTES),
    tool_lists=pa.list_(_records(name=_TEXT, description=_TEXT, parameters=_TEXT)),
    nodes=_records(
        parent=_INT,
        message=_INT,
        tools=_INT,
        call=_INT,
        cause=_TEXT,
        excluded=_TEXT,
        original=_INT,
        body_start=_INT,
        body_end=_INT,
        versions=_records(version=_LONG, start=_INT, end=_INT),
        experts=_struct(start=_INT, layers=_INT, top_k=_INT, dtype=_TEXT, rows=_INT),
        forced=_records(start=_INT, end=_INT),
        constrained=_records(start=_INT, end=_INT),
    ),
    calls=_records(
        dialect=_TEXT,
        kind=_TEXT,
        sampling=_struct(temperature=_REAL, top_p=_REAL, top_k=_LONG, max_tokens=_LONG, seed=_LONG),
        started=_REAL,
        seconds=_REAL,
        node=_INT,
        finish=_TEXT,
        usage=_USAGE,
        malformed_calls=_INT,
        prompt_digest=_TEXT,
        sampled_digest=_TEXT,
        error=_TEXT,
        template_args=_TEXT,
        overruled=pa.map_(_TEXT, _TEXT),
        replayed=_INT,
    ),
    unanswered=_INTS,
    # One entry per node. They stand apart from `nodes`, so that a reader of text need not decompress them.
    token_ids=pa.list_(_INTS),
    unexpanded_ids=pa.list_(_INTS),
    logprobs=pa.list_(_FLOATS),
    ref_logprobs=pa.list_(_FLOATS),
    routed_experts=pa.list_(_BYTES),
    kept_ids=pa.list_(_INTS),
    kept_counts=pa.list_(_INTS),
    packed_experts=pa.list_(_BYTES),
    model=_TEXT,
)

SAMPLES = _schema(
    "samples",
    sample_id=_TEXT,
    **_IDENTITY,
    group_size=_INT,
    step=_LONG,
    rank=_INT,
    branch=_INT,
    branch_count=_INT,
    is_final_branch=_FLAG,
    token_ids=_INTS,
    sampled_mask=_MASK,
    loss_mask=_MASK,
    logprobs=_FLOATS,
    is_content=_MASK,
    prompt_length=_INT,
    spans=_records(node=_INT, start=_INT, end=_INT, role=_TEXT, temperature=_REAL, policy_version=_LONG),
    reward=_REAL,
    rewards=_NUMBERS,
    advantage=_REAL,
    advantages=_FLOATS,
    rl_weights=_FLOATS,
    ce_weights=_FLOATS,
    ref_kl_weights=_FLOATS,
    rollout_loss_tokens=_LONG,
    policy_start=_LONG,
    policy_end=_LONG,
    stop=_TEXT,
    truncated=_FLAG,
    floored=_FLAG,
    num_turns=_INT,
    metrics=_NUMBERS,
    ref_logprobs=_FLOATS,
    ref_top_ids=pa.list_(_INTS),
    ref_top_logprobs=pa.list_(_FLOATS),
    routed_experts=_BYTES,
    routed_experts_dtype=_TEXT,
    routed_experts_shape=_INTS,
    routed_experts_rows=_INT,
    kept_ids=_INTS,
    kept_counts=_INTS,
    images=pa.list_(_BYTES),
    image_order=_INTS,
    mm_token_type_ids=pa.list_(pa.int8()),
    mm_tensors=_records(name=_TEXT, dtype=_TEXT, shape=_INTS, data=_BYTES),
    constrained_mask=_MASK,
    packed_experts=_records(rows=_INT, data=_BYTES),
)

TABLES = {schema.metadata[b"table"].decode(): schema for schema in (SCORES, TRACES, SAMPLES)}
