import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.tokens.load import load_renderer
from tests.fixtures.models import SMOLLM
from tests.tokens.real_templates import NO_TOOLS, ids_of, user

LOOP = "{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}"


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "model")


@pytest.fixture
def hub(monkeypatch):
    """A hub on loopback that refuses everything with `hub.code`."""

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            self.send_response(403 if server.code == "GatedRepo" else 404)
            self.send_header("X-Error-Code", server.code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.code, server.requests = "RepoNotFound", 0
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def refusal(source, **options):
    with pytest.raises(ConfigError) as caught:
        load_renderer(str(source), **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.heavy
def test_a_cached_model_loads_without_asking_the_hub(smollm, hub):
    renderer = load_renderer(SMOLLM)
    assert (renderer.stop_ids, renderer.context_window) == ({2}, 8192)
    assert (renderer.supports_tools, renderer.supports_images, hub.requests) == (False, False, 0)


@pytest.mark.parametrize(("code", "cause"), [("RepoNotFound", "nor on huggingface.co"), ("GatedRepo", "is gated")])
def test_the_hubs_refusal_is_explained(hub, code, cause):
    hub.code = code
    assert cause in refusal("nobody/nothing")


def test_a_silent_hub_is_given_up_on(hub, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr("rollout_farm.tokens.model_files._HUB_TIMEOUT", 0.05)
        assert "could not be downloaded" in refusal("nobody/nothing")


def test_a_missing_model_is_named_when_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "'nobody/nothing' is not a folder or in the Hugging Face cache" in refusal("nobody/nothing")
    assert "neither a folder nor a Hugging Face id" in refusal("/no/such/folder")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "is not a tokenizer"),
        ("config.json", "{", "config.json is not valid JSON"),
        ("chat_template.jinja", None, "has no chat template"),
        ("chat_template.jinja", "\n{% if %}", "line 2"),
        ("chat_template.jinja", "Hello", "does not print"),
        ("chat_template.jinja", "{{ raise_exception('no\nway') }}", "no way"),
        ("chat_template.jinja", "{{ messages.__class__.__mro__ }}" + LOOP, "unsafe"),
    ],
)
def test_a_bad_file_is_named(folder, name, content, cause):
    if content is None:
        (folder / name).unlink()
    else:
        (folder / name).write_text(content)
    assert cause in refusal(folder)


def test_a_bad_option_is_named(folder):
    assert "missing.jinja" in refusal(folder, chat_template=folder / "missing.jinja")
    assert "'messages'" in refusal(folder, template_args={"messages": []})


def test_another_template_gets_its_arguments_and_a_fixed_date(folder):
    file = folder / "mine.jinja"
    file.write_text("\ufeff{{ greeting }} {{ strftime_now('%F') }} " + LOOP)
    renderer = load_renderer(str(folder), chat_template=file, template_args={"greeting": "Today"})
    assert renderer.decode(ids_of(renderer.render([user("Hi")], NO_TOOLS))) == "Today 2026-01-01 Hi<|im_end|>"
    assert renderer.fingerprint["template"] != load_renderer(str(folder)).fingerprint["template"]
