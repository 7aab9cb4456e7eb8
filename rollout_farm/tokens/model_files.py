"""The small files of a model, from a folder or the Hugging Face hub. Weights are never fetched."""

import json
from pathlib import Path
from typing import Any

from rollout_farm.errors import ConfigError

_NAMES = [
    "tokenizer.json",
    "tiktoken.model",
    "tokenization_kimi.py",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
]
_HUB_TIMEOUT = 10


def model_folder(source: str) -> Path:
    """A complete copy in the cache is used as it is, so that a run does not wait for the hub or change with it."""
    if Path(source).is_dir():
        return Path(source)

    import huggingface_hub as hub
    from huggingface_hub import errors

    cached = None
    try:
        files = (hub.try_to_load_from_cache(source, name) for name in ("tokenizer.json", "tokenization_kimi.py"))
        if file := next((file for file in files if isinstance(file, str)), None):
            cached = Path(file).parent
            if all((cached / name).exists() for name in ("config.json", "generation_config.json")) and own_template(
                cached
            ):
                return cached
        hub.HfApi().model_info(source, timeout=_HUB_TIMEOUT)  # The download's own first request has no time limit.
        return Path(hub.snapshot_download(source, allow_patterns=_NAMES, etag_timeout=_HUB_TIMEOUT))
    except errors.HFValidationError:
        problem = "is neither a folder nor a Hugging Face id"
    except errors.GatedRepoError:
        problem = "is gated: accept its terms on huggingface.co and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        problem = "is neither a folder nor on huggingface.co; if it is private, set HF_TOKEN"
    except ConfigError:
        raise
    except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
        if cached:
            return cached
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        problem = f"is not a folder or in the Hugging Face cache, and could not be downloaded ({reason})"
    raise ConfigError(f"model {source!r} {problem}")


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read {file}: {getattr(error, 'strerror', None) or 'it is not UTF-8'}") from None


def read_json(file: Path) -> dict[str, Any]:
    """The object in `file`, or an empty one if there is no such file."""
    try:
        content = json.loads(read_text(file)) if file.exists() else {}
    except ValueError as error:
        raise ConfigError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{file} does not hold a JSON object")
    return content


def own_template(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return read_text(file)
    for name in ("chat_template.json", "tokenizer_config.json"):
        template = read_json(folder / name).get("chat_template")
        if isinstance(template, list):
            named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
            template = named.get("default")
        if template and isinstance(template, str):
            return template
    return None
