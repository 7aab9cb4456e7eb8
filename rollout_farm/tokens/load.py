"""From a model's name to its renderer."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import xxhash
from tokenizers import AddedToken, Tokenizer

from rollout_farm.errors import ConfigError
from rollout_farm.tokens.base import Renderer
from rollout_farm.tokens.formats.base import ToolFormat
from rollout_farm.tokens.layout import Layout
from rollout_farm.tokens.model_files import model_folder, own_template, read_json, read_text
from rollout_farm.tokens.probe import probe
from rollout_farm.tokens.renderer import TemplateRenderer
from rollout_farm.tokens.template import TODAY, Template, TemplateRefusal
from rollout_farm.tokens.tiktoken_model import from_ranks, split_pattern
from rollout_farm.tokens.vocabulary import Vocabulary

_OUR_VARIABLES = {"messages", "tools", "add_generation_prompt"}


def load_renderer(
    source: str,
    *,
    chat_template: Path | None = None,
    template_args: Mapping[str, Any] = {},
    tool_format: ToolFormat | None = None,
    reasoning: Literal["keep", "strip"] = "keep",
) -> Renderer:
    """`source` is a Hugging Face id or a folder. Anything wrong with it is a ConfigError."""
    for name in sorted(_OUR_VARIABLES & template_args.keys()):
        raise ConfigError(f"template_args cannot set {name!r}, which comes from each request")
    folder = model_folder(source)
    if not any((folder / name).exists() for name in ("tokenizer.json", "tiktoken.model")):
        raise ConfigError(f"model {source!r} has no tokenizer.json; set model.tokenizer to a model that has one")
    template_source = read_text(chat_template) if chat_template else own_template(folder)
    if template_source is None:
        raise ConfigError(f"model {source!r} has no chat template; set model.chat_template to a Jinja file")

    settings = read_json(folder / "tokenizer_config.json")
    tokenizer, tokenizer_hash = _tokenizer(folder, settings)
    named = _named_tokens(read_json(folder / "special_tokens_map.json")) | _named_tokens(settings)
    config = read_json(folder / "config.json")
    config |= config.get("text_config") or {}
    stop_ids = _ids(read_json(folder / "generation_config.json").get("eos_token_id", config.get("eos_token_id")))
    stop_ids |= _ids(tokenizer.token_to_id(named.get("eos_token", "")))

    vocabulary = Vocabulary(tokenizer)
    try:
        template = Template(template_source, {**named, **template_args})
        stops = [text for text, token_id in vocabulary.controls.items() if token_id in stop_ids]
        traits = probe(template, vocabulary, stops, tool_format)
    except TemplateRefusal as error:
        where = chat_template or f"the chat template of {source!r}"
        raise ConfigError(f"{where} cannot be used: {' '.join(str(error).split())}") from None
    for token in (traits.end_token, traits.history_format.end_token):
        stop_ids |= _ids(vocabulary.controls.get(token or ""))
    if not stop_ids:
        raise ConfigError(f"model {source!r} names no end token; set eos_token in its tokenizer_config.json")

    probed = asdict(traits) | {"tool_format": traits.tool_format and traits.tool_format.name}
    fingerprint = {
        "tokenizer": tokenizer_hash,
        "template": xxhash.xxh3_64_hexdigest(template_source.encode()),
        "template_args": json.dumps(dict(template_args), sort_keys=True, default=str),
        "date": TODAY.date().isoformat(),
        "reasoning": reasoning,
        **{name: found if isinstance(found, str) else json.dumps(found) for name, found in probed.items()},
    }
    return TemplateRenderer(
        Layout(template, vocabulary, traits),
        stop_ids,
        strip_reasoning=reasoning == "strip",
        context_window=config.get("max_position_embeddings"),
        fingerprint=fingerprint,
    )


def _tokenizer(folder: Path, settings: Mapping[str, Any]) -> tuple[Tokenizer, str]:
    added = settings.get("added_tokens_decoder") or {}
    is_json = (folder / "tokenizer.json").exists()
    content = read_text(file := folder / ("tokenizer.json" if is_json else "tiktoken.model"))
    source = "" if is_json else read_text(folder / "tokenization_kimi.py")
    try:
        tokenizer = Tokenizer.from_str(content) if is_json else from_ranks(content, split_pattern(source), added)
    except Exception as error:  # The library raises nothing narrower.
        raise ConfigError(f"{file} is not a tokenizer: {error}") from None
    # Some models list their newest tokens only in tokenizer_config.json.
    for _, token in sorted(added.items(), key=lambda item: int(item[0])):
        if tokenizer.token_to_id(token["content"]) is None:
            flags = {flag: token.get(flag, False) for flag in ("lstrip", "rstrip", "normalized", "special")}
            tokenizer.add_tokens([AddedToken(token["content"], **flags)])
    return tokenizer, xxhash.xxh3_64_hexdigest(content.encode())


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token` and its like, which templates use as variables."""
    extra = settings.get("extra_special_tokens")
    tokens = {**settings, **(extra if isinstance(extra, dict) else {})}
    texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _ids(value: Any) -> set[int]:
    return {token_id for token_id in (value if isinstance(value, list) else [value]) if isinstance(token_id, int)}
