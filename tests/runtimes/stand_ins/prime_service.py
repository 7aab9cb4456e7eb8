"""Prime's REST routes and its gateway's Connect routes, as far as we call them."""

import asyncio
import struct
from contextlib import suppress

from aiohttp import web
from prime_sandboxes._proto.command_session import command_session_pb2 as session

from tests.runtimes.stand_ins.boxes import BOXES, KEY, ROOTS, Box

API, GATEWAY = "/api/v1/sandbox", "/gateway/user/{id}"
NOW = "2026-01-01T00:00:00Z"
routes = web.RouteTableDef()


def api(method, path):
    def add(handler):
        @routes.route(method, API + path)
        async def serve(request):
            if request.headers.get("Authorization") != f"Bearer {KEY}":
                raise web.HTTPUnauthorized()
            return web.json_response(await handler(request, BOXES.get(request.match_info.get("id"))))

    return add


def status(box):
    if box.pid is None:
        return {"status": "ERROR", "error_type": "IMAGE_PULL_FAILED", "error_message": "the image was not found"}
    return {"status": "RUNNING" if box.running else "TERMINATED"}


def described(box):
    fixed = {"disk_mount_path": "/", "created_at": NOW, "updated_at": NOW}
    return {**box.asked, **fixed, **status(box), "id": box.id}


@api("POST", "")
async def create(request, _):
    asked = await request.json()
    labels = dict(label.split("=", 1) for label in asked["labels"])
    box = Box("prime", labels, asked, asked.get("network_allowlist"))
    if asked["docker_image"] in ROOTS:
        await box.start(asked["docker_image"], [asked["start_command"]["executable"], *asked["start_command"]["args"]])
    return described(box)


@api("GET", "")
async def listing(request, _):
    """One sandbox a page, so that a client has to follow the cursor."""
    wanted, start = set(request.query.getall("labels", ())), int(request.query.get("cursor", 0))
    boxes = [box for box in BOXES.values() if box.service == "prime" and wanted <= set(box.asked["labels"])]
    boxes = [box for box in boxes if box.running or request.query.get("is_active") != "true"]
    more = start + 1 < len(boxes)
    page = {"page": 1, "perPage": 1, "hasNext": more, "next_cursor": str(start + 1) if more else None}
    return {"sandboxes": [described(box) for box in boxes[start : start + 1]], **page}


@api("POST", "/status:batchGet")
async def statuses(request, _):
    ids = (await request.json())["sandbox_ids"]
    return {"statuses": [{"sandbox_id": id, **status(BOXES[id])} for id in ids], "errors": []}


@api("POST", "/{id}/auth")
async def auth(request, box):
    access = {"user_ns": "user", "job_id": box.id, "token": "gateway-token", "expires_at": "2200-01-01T00:00:00Z"}
    return {"gateway_url": f"{request.url.origin()}/gateway", **access}


@api("PUT", "/{id}/egress-policy")
async def set_policy(request, box):
    """A policy holds only once the client has asked after it."""
    box.wanted = await request.json()
    return {"policy": box.wanted, "generation": 2, "applied_generation": 1, "applied": False}


@api("GET", "/{id}/egress-policy")
async def get_policy(request, box):
    box.policies.append(box.wanted["allowlist"])
    return {"policy": box.wanted, "generation": 2, "applied_generation": 2, "applied": True}


@api("GET", "/{id}")
async def get(request, box):
    return described(box)


@api("DELETE", "/{id}")
async def delete(request, box):
    if not box.running:
        raise web.HTTPNotFound()
    await box.end()
    return {}


@routes.post(GATEWAY + "/upload")
async def upload(request):
    data, path = (await request.post())["file"].file.read(), request.query["path"]
    box = BOXES[request.match_info["id"]]
    if len(data) > box.asked["disk_size_gb"] * 2**30:
        raise web.HTTPInsufficientStorage()
    await box.write(path, data)
    return web.json_response({"success": True, "path": path, "size": len(data), "timestamp": NOW})


@routes.post(GATEWAY + "/command_session.CommandSession/Start")
async def start(request):
    async def send(flags, payload):
        await response.write(struct.pack(">BI", flags, len(payload)) + payload)

    async def announce(**event):
        await send(0, session.StartResponse(event=event).SerializeToString())

    async def copy(name):
        while data := await getattr(process, name).read(1 << 18):
            await announce(data={name: data})

    box, asked = BOXES[request.match_info["id"]], session.StartRequest.FromString((await request.read())[5:])
    process = box.processes[asked.session_uuid] = await box.spawn([asked.command.cmd, *asked.command.args])
    response = web.StreamResponse(headers={"Content-Type": "application/connect+proto"})
    response.force_close()
    with suppress(ConnectionError):
        await response.prepare(request)
        await announce(start={"pid": process.pid})
        await asyncio.gather(copy("stdout"), copy("stderr"))
        await announce(end={"exit_code": await process.wait()})
        await send(2, b"{}")
    return response


@routes.post(GATEWAY + "/command_session.CommandSession/SendInput")
async def send_input(request):
    box, asked = BOXES[request.match_info["id"]], session.SendInputRequest.FromString(await request.read())
    if not box.running:
        return web.json_response({"code": "not_found", "message": "no such session"}, status=404)
    box.processes[asked.session.session_uuid].stdin.write(asked.input.stdin)
    response = web.Response(content_type="application/proto")
    response.force_close()  # Without TLS the SDK would keep the connection in a pool of the whole process.
    return response
