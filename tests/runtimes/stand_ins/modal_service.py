"""Modal's control plane and its task command router, as far as we call them."""

import base64
import hashlib
import json
import uuid

from aiohttp import web
from google.protobuf.json_format import MessageToDict
from grpclib import GRPCError, Status
from modal_proto import api_grpc, task_command_router_grpc
from modal_proto import api_pb2 as api
from modal_proto import task_command_router_pb2 as router

from tests.runtimes.stand_ins.boxes import BOXES, KEY, ROOTS, Box

TOKEN = f"e30.{base64.urlsafe_b64encode(json.dumps({'exp': 2**33}).encode()).decode().rstrip('=')}.e30"


def partly(base):
    """`base`, with every method that a subclass leaves out answering UNIMPLEMENTED."""

    def missing(name):
        async def method(self, stream):
            raise GRPCError(Status.UNIMPLEMENTED, f"the stand-in has no {name}")

        return method

    return type(base.__name__, (base,), {name: missing(name) for name in base.__abstractmethods__})


def unary(method):
    async def serve(self, stream):
        if isinstance(self, Control) and stream.metadata.get("x-modal-token-secret") != KEY:
            raise GRPCError(Status.UNAUTHENTICATED, "Token not found")
        request = await stream.recv_message()
        await stream.send_message(stream._send_type(**await method(self, request) or {}))

    return serve


def running(id):
    if not BOXES[id].running:
        raise GRPCError(Status.NOT_FOUND, "the sandbox has finished")
    return BOXES[id]


class Control(partly(api_grpc.ModalClientBase)):
    def __init__(self, url, http_url):
        self.url, self.http_url = url, http_url
        self.images, self.mounts, self.contents, self.blobs = {}, {"": {}}, {}, {}

    async def put(self, request):
        data = self.blobs[request.match_info["id"]] = await request.read()
        return web.Response(headers={"ETag": f'"{hashlib.md5(data).hexdigest()}"'})

    @unary
    async def AppGetOrCreate(self, request):
        return {"app_id": "ap-1"}

    @unary
    async def AuthTokenGet(self, request):
        return {"token": TOKEN}

    @unary
    async def EnvironmentGetOrCreate(self, request):
        return {
            "environment_id": "en-1",
            "metadata": {"name": "main", "settings": {"image_builder_version": "2025.06"}},
        }

    @unary
    async def BlobCreate(self, request):
        id = uuid.uuid4().hex
        return {"blob_ids": [id], "upload_urls": {"items": [f"{self.http_url}/blob/{id}"]}}

    @unary
    async def MountBatchedCheckExistence(self, request):
        return {"missing_sha256_hex_hashes": [one for one in request.sha256_hex_hashes if one not in self.contents]}

    @unary
    async def MountPutFile(self, request):
        if kind := request.WhichOneof("data_oneof"):
            self.contents[request.sha256_hex] = request.data if kind == "data" else self.blobs.pop(request.data_blob_id)
        return {"exists": request.sha256_hex in self.contents}

    @unary
    async def MountGetOrCreate(self, request):
        id = f"mo-{len(self.mounts)}"
        self.mounts[id] = {file.filename: self.contents[file.sha256_hex] for file in request.files}
        return {"mount_id": id, "handle_metadata": {"content_checksum_sha256_hex": id}}

    @unary
    async def ImageGetOrCreate(self, request):
        """An image is a list of steps, which each of its sandboxes takes as it starts."""
        image, steps, id = request.image, [], f"im-{len(self.images)}"
        for word, _, rest in (line.partition(" ") for line in image.dockerfile_commands if line):
            if word == "FROM" and rest == "base":
                steps += self.images[image.base_images[0].image_id]
            elif word == "FROM" and rest not in ROOTS:
                failure = {"status": api.GenericResult.GENERIC_STATUS_FAILURE, "exception": f"{rest} was not found"}
                return {"image_id": id, "result": failure}
            else:
                steps.append((word, rest, self.mounts[image.context_mount_id]))
        self.images[id] = steps
        return {"image_id": id, "result": {"status": api.GenericResult.GENERIC_STATUS_SUCCESS}, "metadata": {}}

    @unary
    async def SandboxCreateV2(self, request):
        definition, labels = request.definition, {tag.tag_name: tag.tag_value for tag in request.tags}
        box = Box("modal", labels, MessageToDict(request), MessageToDict(definition.outbound_policy)["routes"])
        steps = self.images[definition.image_id]
        last = {word: rest for word, rest, _ in steps}
        await box.start(last["FROM"], [*json.loads(last.get("ENTRYPOINT", "[]")), *definition.entrypoint_args])
        for word, rest, context in steps:  # Modal ignores USER.
            if word == "RUN":
                await box.run(rest)
            elif word == "COPY":
                source, target = rest.split()
                await box.write(source if target == "." else target, context[f"/{source}"])
            elif word == "ENV":
                box.env |= dict([rest.split("=")])
            elif word == "WORKDIR":
                await box.run('mkdir -p "$0"', rest)
                box.workdir = rest
        for mount in definition.mount_ids:
            for path, data in self.mounts[mount].items():
                await box.write(path, data)
        return {"sandbox_id": box.id, "task_id": box.id, "command_router_access": {"url": self.url, "jwt": TOKEN}}

    @unary
    async def SandboxSetOutboundPolicyV2(self, request):
        running(request.sandbox_id).policies.append(MessageToDict(request.outbound_policy)["routes"])

    @unary
    async def SandboxListPage(self, request):
        wanted = {tag.tag_name: tag.tag_value for tag in request.tags}.items()
        boxes = [
            box for box in BOXES.values() if box.service == "modal" and box.running and wanted <= box.labels.items()
        ]
        return {"sandboxes": [{"sandbox": {"id": box.id}} for box in boxes]}

    @unary
    async def SandboxTagsGetV2(self, request):
        labels = BOXES[request.sandbox_id].labels
        return {"tags": [{"tag_name": key, "tag_value": value} for key, value in labels.items()]}

    @unary
    async def SandboxGetStatus(self, request):
        if BOXES[request.sandbox_id].running:
            return {"status": {"state": "STATE_READY", "is_running": True}}
        return {"status": {"state": "STATE_TERMINATED", "termination_reason": "TERMINATION_REASON_PREEMPTED"}}

    @unary
    async def SandboxTerminateV2(self, request):
        await BOXES[request.sandbox_id].end()


class Router(partly(task_command_router_grpc.TaskCommandRouterBase)):
    @unary
    async def TaskExecStart(self, request):
        box = running(request.task_id)
        process = box.processes[request.exec_id] = await box.spawn(request.command_args)
        process.offset = 0

    @unary
    async def TaskExecStdinWrite(self, request):
        process = running(request.task_id).processes[request.exec_id]
        if request.offset != process.offset:
            raise GRPCError(Status.INVALID_ARGUMENT, "the offset is wrong")
        process.offset += len(request.data)
        process.stdin.write(request.data)

    async def TaskExecStdioRead(self, stream):
        request = await stream.recv_message()
        process = BOXES[request.task_id].processes[request.exec_id]
        is_stdout = request.file_descriptor == router.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDOUT
        await stream.send_initial_metadata()
        while data := await (process.stdout if is_stdout else process.stderr).read(1 << 18):
            await stream.send_message(router.TaskExecStdioReadResponse(data=data))
