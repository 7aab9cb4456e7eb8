"""The `[model]` and `[sampling]` sections."""

import os
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from rollout_farm.engines.base import SERVER_KEYS, TEMPLATE_KEYS, Engine
from rollout_farm.engines.truncation import MASK_FLAG
from rollout_farm.errors import ConfigError
from rollout_farm.plugins import installed, load_class, load_plugin
from rollout_farm.settings import ConfigPath, Settings, config_folder
from rollout_farm.tokens.formats import load_format
from rollout_farm.tokens.formats.base import ToolFormat
from rollout_farm.trace.calls import SamplingParams

_COMMON_KEYS = {"name", "engine", "context_window", "timeout", "retries"}


class Model(Settings):
    name: str = Field(min_length=1)
    """The model is named by a Hugging Face id or a folder. For an `endpoint`, give the provider's name for it."""
    engine: str = "local"
    """This engine answers the model's calls: "local", "vllm", "endpoint", an installed plug-in, or "file.py:Class"."""
    context_window: PositiveInt | None = None
    """A prompt and its reply together may have this many tokens. By default the engine's own limit holds."""
    timeout: PositiveFloat = 3600
    """One model call may take this many seconds, retries included."""
    retries: int = Field(4, ge=0)
    """A failed call is sent again up to this many times. Unless this is 0, an outage is also waited out for up to ten
    minutes.
    """

    base_url: tuple[str, ...] = ()
    """An `endpoint` calls the API at this URL. With `vllm`, list running servers here, and the farm starts none."""
    api_key_env: str | None = None
    """The key for `base_url` is read from the environment variable of this name."""
    dialect: str = "chat"
    """An `endpoint` speaks this format: "chat", "responses", "messages", "gemini" or "interactions"."""
    reasoning_effort: str | None = Field(None, min_length=1)
    """Every call to an `endpoint` asks for this effort, such as "high", in place of the harness's. It works in "chat",
    "responses" and "messages". The other engines take an effort in `template_args`.
    """

    tokenizer: str | None = None
    """The tokenizer comes from this Hugging Face id or folder, and by default from `name`. A copy in the cache is used
    without asking the hub.
    """
    chat_template: ConfigPath | None = None
    """This Jinja file takes the place of the model's own chat template."""
    template_args: dict[str, Any] = {}
    """The chat template gets these variables, such as `{ enable_thinking = false }`."""
    tool_format: str | None = None
    """The model writes tool calls in this format, given as a name or as "file.py:Class". By default the farm finds it
    by probing the chat template.
    """
    reasoning: Literal["keep", "strip"] = "keep"
    """Some templates drop earlier reasoning when a user speaks again. With "keep" the model still sees it, and the
    conversation stays one branch. With "strip" it is dropped, which begins a new branch.
    """
    routed_experts: bool = False
    """If true, samples record which experts each token went to, so that a trainer can replay the routing."""

    replicas: PositiveInt = 1
    """The farm starts this many copies of the engine."""
    gpus: int | None = Field(None, ge=0)
    """Each replica reserves this many GPUs. By default `vllm` takes as many as its parallel sizes need, and `local`
    takes one if there is one.
    """
    tensor_parallel: PositiveInt = 1
    """`vllm` splits each pipeline stage of a replica over this many GPUs of one node."""
    pipeline_parallel: PositiveInt = 1
    """`vllm` splits a replica's layers into this many stages, each of which may be on another node."""
    labels: dict[str, str] = {}
    """Replicas run only on nodes that have these Ray labels."""
    executable: tuple[str, ...] = ("vllm",)
    """This command starts vLLM. It may belong to another Python environment."""
    args: tuple[str, ...] = ()
    """These flags are added to `vllm serve`."""
    env: dict[str, str] = {}
    """Each replica gets these further environment variables. Their values are masked where the config is stored."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Replicas compute in this type. With "auto" the engine chooses, and `local` takes float32 on a CPU."""
    max_batch: PositiveInt = 64
    """`local` decodes up to this many requests together."""
    lora: bool = False
    """If true, replicas start so that they can load a trainer's LoRA adapters."""
    start_timeout: PositiveFloat = 1800
    """A replica may take this many seconds to start, or to load new weights."""
    hang_timeout: PositiveFloat = 300
    """A replica is restarted if it has work, is not paused, and makes no progress for this many seconds."""

    _engine: type[Engine]
    _tool_format: ToolFormat | None

    @field_validator("base_url", "executable", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @field_validator("base_url")
    @classmethod
    def _http_urls(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        for url in urls:
            parts = urlsplit(url)
            if parts.username or parts.password or parts.query:
                raise ValueError("a URL is stored with the run, so it may hold no password or query; use api_key_env")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError(f"{url!r} is not an http(s) URL, such as 'http://127.0.0.1:8000/v1'")
        return tuple(url.rstrip("/") for url in urls)

    @field_validator("name", "tokenizer")
    @classmethod
    def _folder_beside_config(cls, name: str | None, info: ValidationInfo) -> str | None:
        folder = config_folder(info) / name if name else None
        return str(folder.resolve()) if folder and folder.is_dir() and any(folder.glob("*.json")) else name

    def model_post_init(self, context: Any) -> None:
        folder = Path((context or {}).get("folder", Path.cwd()))
        try:
            self._engine = load_class("engines", Engine, self.engine, folder)  # type: ignore[type-abstract]
        except ConfigError as error:
            raise ValueError(f"engine: {error}") from error
        try:
            self._tool_format = None if self.tool_format is None else load_format(self.tool_format, folder)
        except ConfigError as error:
            raise ValueError(f"tool_format: {error}") from error

    @model_validator(mode="after")
    def _keys_suit_engine(self) -> Self:
        changed = {key for key, field in Model.model_fields.items() if getattr(self, key) != field.default}
        for key in sorted(changed - _COMMON_KEYS - self._engine.keys):
            raise ValueError(f"{key!r} does not apply to the {self.engine!r} engine")
        of_replicas = changed - _COMMON_KEYS - TEMPLATE_KEYS - SERVER_KEYS - {"dialect", "reasoning_effort"}
        for key in sorted(of_replicas) if self.base_url else ():
            raise ValueError(f"{key!r} is for replicas that the farm starts, but base_url names running ones")
        self.plugin.check_settings()
        if self.dialect not in installed("dialects"):
            raise ValueError(f"dialect {self.dialect!r} is not one of {', '.join(sorted(installed('dialects')))}")
        if self.reasoning_effort and not load_plugin("dialects", self.dialect, Path()).upstream().effort_field:
            raise ValueError(f"'reasoning_effort' does not apply to the {self.dialect!r} dialect")
        return self

    @property
    def plugin(self) -> Engine:
        """The engine that `engine` names."""
        return self._engine(self)

    @property
    def tool_format_plugin(self) -> ToolFormat | None:
        """The format that `tool_format` names."""
        return self._tool_format

    @property
    def yields_tokens(self) -> bool:
        return self._engine.yields_tokens

    @property
    def returns_masks(self) -> bool:
        return any(arg.replace("_", "-") == MASK_FLAG for arg in self.args)

    def flag(self, name: str) -> str | None:
        """The value that `args` gives a flag of vLLM's."""
        words = [word for arg in self.args for word in (arg.split("=", 1) if arg.startswith("-") else [arg])]
        values = [value for word, value in pairwise(words) if word.replace("_", "-") == name]
        return values[-1] if values else None

    def api_key(self) -> str | None:
        if self.api_key_env is None:
            return None
        if not (key := os.environ.get(self.api_key_env, "").strip()):
            raise ConfigError("the environment variable that api_key_env names is not set (it takes a name, not a key)")
        return key


class Sampling(Settings):
    """How replies are sampled. These settings override whatever a harness asks for."""

    temperature: float = Field(1.0, ge=0, le=2)
    """Replies are sampled at this temperature. Stored logprobs are those of the distribution after it is applied."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Each token is drawn among the likeliest ones that together have this much probability. Below 1, shards also hold
    the ids that were kept, which a trainer must apply.
    """
    top_k: PositiveInt | None = None
    """Each token is drawn among this many likeliest ones. Shards then hold the ids that were kept, as for `top_p`."""
    max_tokens: PositiveInt | None = None
    """One reply may have this many tokens. By default it has what the harness asks for, or all the room left in the
    context.
    """

    @property
    def warnings(self) -> tuple[str, ...]:
        """What to tell a user who will train on samples made with these settings."""
        if self.temperature == 0:
            return ("sampling.temperature is 0, so the rollouts of a group will hardly differ",)
        if self.top_p < 1 or self.top_k:
            return (
                "with sampling.top_p or top_k, logprobs are among each token's `kept_ids`; a trainer of your own "
                "must apply those, as rf.sampled_logprobs does, or its importance ratios are biased",
            )
        return ()

    def over(self, asked: SamplingParams) -> SamplingParams:
        top_p = self.top_p if self.top_p < 1 else None
        return SamplingParams(self.temperature, top_p, self.top_k, self.max_tokens or asked.max_tokens, asked.seed)
