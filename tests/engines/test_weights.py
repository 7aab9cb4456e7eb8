import asyncio
import json
from array import array

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from safetensors.numpy import save_file

from rollout_farm.engines.settings import Model
from rollout_farm.engines.weights import Weights, check_weights, policy_of, update_replica
from rollout_farm.errors import ConfigError, Failure
from rollout_farm.testing.engine import Say, ScriptedEngine
from tests.engines.calls import client_of, sample, until

PROJECTION = "model.layers.0.q_proj"
SHAPES = {"model.embed.weight": (10, 4), f"{PROJECTION}.weight": (6, 4)}
A, B = (f"base_model.model.{PROJECTION}.lora_{half}.weight" for half in "AB")
PROMPT = array("i", [1, 2])


def save(file, shapes):
    file.parent.mkdir(exist_ok=True)
    save_file({name: np.zeros(shape, np.float16) for name, shape in shapes.items()}, file)
    return file


@pytest.fixture
def model(tmp_path):
    save(tmp_path / "base/model.safetensors", {**SHAPES, "model.layers.1.predict_next.weight": (4, 4)})
    (tmp_path / "base/config.json").write_text('{"num_hidden_layers": 1, "tie_word_embeddings": true}')
    return Model(name=str(tmp_path / "base"), engine="vllm", lora=True)


@pytest.fixture
async def server(model_folder, model):
    async with ScriptedEngine(model_folder, lambda _: Say([100] * 20, token_delay=0.01), name=model.name) as server:
        yield server


@pytest.mark.parametrize("place", ["HF_HOME", "HF_HUB_CACHE", "--download-dir"])
def test_the_model_is_found_where_its_replicas_download_it(tmp_path, place):
    repository, commit = tmp_path / "hub/models--some--model", "a" * 40
    save_to = repository / "snapshots" / commit
    save_to.mkdir(parents=True)
    save(save_to / "model.safetensors", SHAPES)
    (save_to / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs/v2").write_text(commit)
    where = str(tmp_path if place == "HF_HOME" else tmp_path / "hub")
    args, env = ((place, where), {}) if place.startswith("-") else ((), {place: where})
    model = Model(name="some/model", engine="vllm", args=("--revision", "v2", *args), env=env)
    one = save(tmp_path / "new/model.safetensors", {"model.embed.weight": (10, 4)})
    with pytest.raises(ConfigError, match=f"it lacks {PROJECTION}"):
        check_weights(Weights(1, path=str(one.parent)), model)


@pytest.mark.parametrize("configured", ["base", "new"])
def test_without_the_models_weights_a_checkpoint_still_needs_every_layer(tmp_path, configured):
    weights = Weights(1, path=str(save(tmp_path / "new/model.safetensors", SHAPES).parent))
    (tmp_path / "base").mkdir()
    model = Model(name=str(tmp_path / "base"), engine="vllm")
    (tmp_path / configured / "config.json").write_text('{"num_hidden_layers": 1}')
    check_weights(weights, model)
    (tmp_path / configured / "config.json").write_text('{"num_hidden_layers": 2}')
    with pytest.raises(ConfigError, match="no tensor of the model's layer 1"):
        check_weights(weights, model)


def test_a_sharded_checkpoint_passes_until_a_shard_is_missing(model, tmp_path):
    places = {name: f"part-{at}.safetensors" for at, name in enumerate([*SHAPES, "lm_head.weight"])}
    files = [save(tmp_path / "new" / file, {name: SHAPES.get(name, (10, 4))}) for name, file in places.items()]
    (tmp_path / "new/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    check_weights(Weights(1, "checkpoint", str(tmp_path / "new")), model)
    files[1].unlink()
    with pytest.raises(ConfigError, match=r"cannot read .*part-1"):
        check_weights(Weights(1, "checkpoint", str(tmp_path / "new")), model)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"model.embed.weight": (10, 4)}, f"lacks {PROJECTION}.weight"),
        ({f"module.{name}": shape for name, shape in SHAPES.items()}, "has no module.model.embed.weight and 1 more"),
        ({**SHAPES, "model.embed.weight": (12, 4)}, r"shape \[12, 4\], not the model's \[10, 4\]"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(model, tmp_path, shapes, message):
    with pytest.raises(ConfigError, match=message):
        check_weights(Weights(1, "checkpoint", str(save(tmp_path / "new/model.safetensors", shapes).parent)), model)


def test_a_checkpoint_cut_at_any_byte_is_refused(model, tmp_path):
    file = save(tmp_path / "new/model.safetensors", SHAPES)
    whole = file.read_bytes()
    for size in range(len(whole)):
        file.write_bytes(whole[:size])
        with pytest.raises(ConfigError, match="truncated"):
            check_weights(Weights(1, "checkpoint", str(file.parent)), model)


def test_a_folder_that_cannot_be_looked_at_is_refused(model, tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*File name too long"):
        check_weights(Weights(1, "checkpoint", str(tmp_path / ("a" * 300))), model)


def test_a_missing_or_empty_folder_is_refused(model, tmp_path):
    for path, message in (tmp_path / "absent", "is not a folder"), ("", "is not a folder"), (tmp_path, "holds no"):
        with pytest.raises(ConfigError, match=message):
            check_weights(Weights(1, "checkpoint", str(path)), model)


@pytest.mark.parametrize(
    ("shapes", "config", "message"),
    [
        ({A: (2, 4)}, {}, "lacks its other half"),
        ({A: (2, 5), B: (6, 2)}, {}, r"needs \[2, 4\]"),
        ({A.replace("q_", "z_"): (2, 4), B.replace("q_", "z_"): (6, 2)}, {}, "the model does not have"),
        ({A: (128, 4), B: (6, 128)}, {"r": 128}, "--max-lora-rank"),
        ({A: (2, 4), B: (6, 2)}, {"use_dora": True}, "use_dora"),
        ({A: (2, 4), B: (6, 2)}, {"r": None}, "needs numbers"),
    ],
)
def test_a_bad_adapter_is_refused(model, tmp_path, shapes, config, message):
    folder = save(tmp_path / "new/adapter_model.safetensors", shapes).parent
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 4, **config}))
    with pytest.raises(ConfigError, match=message):
        check_weights(Weights(1, "lora", str(folder)), model)


async def test_a_reply_carries_on_through_an_update(server, model, engine_http):
    call = asyncio.create_task(sample(client_of(server.url, model, engine_http), PROMPT))
    await until(lambda: server.generation_tokens)
    await update_replica(server.url, Weights(4, "checkpoint", "/new"), model, None, engine_http)
    reply = await call
    assert ([span.version for span in reply.versions], len(reply.ids)) == ([0, 4], 21)
    assert (server.reloads, len(server.requests)) == (["/new"], 1)


@pytest.mark.parametrize(("hangs", "message"), [(False, "answered 500.*disk"), (True, "/collective_rpc took over")])
async def test_a_failed_update_leaves_no_pause_and_no_trusted_tokens(
    server, model, engine_http, monkeypatch, hangs, message
):
    async def reload(path):
        if hangs:
            deadlines[model.start_timeout].reschedule(0)
            await asyncio.Event().wait()
        raise OSError("the disk went away")

    def noted(seconds):
        deadlines[seconds] = timeout(seconds)
        return deadlines[seconds]

    server.reload, deadlines, timeout = reload, {}, asyncio.timeout
    with monkeypatch.context() as patch, pytest.raises(Failure, match=message):
        patch.setattr(asyncio, "timeout", noted)
        await update_replica(server.url, Weights(4, "checkpoint", "/new"), model, None, engine_http)
    assert server.resumed.is_set()
    assert "unfinished-update" in (await sample(client_of(server.url, model, engine_http), PROMPT, max_tokens=1)).defect


async def test_a_cancelled_update_leaves_no_pause(server, model, engine_http):
    server.reload = lambda path: asyncio.sleep(600)
    update = asyncio.create_task(update_replica(server.url, Weights(4, "checkpoint", "/new"), model, None, engine_http))
    await until(lambda: not server.resumed.is_set())
    update.cancel()
    await asyncio.wait([update])
    assert server.resumed.is_set()


async def test_each_adapter_gets_a_new_name_and_old_ones_are_unloaded(server, model, engine_http):
    for version in 8, 9, 10, 11, 11:
        await update_replica(server.url, Weights(version, "lora", "/same"), model, None, engine_http)
    assert list(server.adapters) == [policy_of(Weights(version, "lora")).adapter for version in (9, 10, 11)]


@pytest.mark.parametrize("kind", ["checkpoint", "lora"])
async def test_a_server_that_answers_in_another_shape_fails_the_update(model, engine_http, kind):
    async def answer(_):
        return web.json_response([])

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with LoopbackServer(app) as server:
        with pytest.raises(Failure, match="does not answer as vLLM does"):
            await update_replica(str(server.make_url("")), Weights(2, kind), model, None, engine_http)


async def test_a_transfer_by_nccl_happens_inside_one_pause(model, engine_http):
    calls = []

    async def record(request):
        calls.append((request.path, await request.json() if request.body_exists else None))
        return web.json_response({"weight_version": "2"})

    update = {"names": ["model.embed.weight"], "dtype_names": ["bfloat16"], "shapes": [[10, 4]]}
    weights = Weights(2, "nccl", transfer={"init_info": {"rank_offset": 1, "world_size": 2}, "update_info": update})
    with pytest.raises(ConfigError, match="--weight-transfer-config"):
        check_weights(weights, model)
    check_weights(weights, model.model_copy(update={"args": ("--weight-transfer-config", '{"backend": "nccl"}')}))

    app = web.Application()
    app.router.add_route("*", "/{path}", record)
    async with LoopbackServer(app) as server:
        await update_replica(str(server.make_url("")), weights, model, None, engine_http)
    assert calls == [
        ("/pause", None),
        ("/update_weight_version", {"new_version": "unfinished-update"}),
        ("/init_weight_transfer_engine", {"init_info": weights.transfer["init_info"]}),
        ("/start_weight_update", None),
        ("/update_weights", {"update_info": update}),
        ("/finish_weight_update", {}),
        ("/update_weight_version", {"new_version": "2"}),
        ("/resume", None),
        ("/weight_info", None),
    ]
