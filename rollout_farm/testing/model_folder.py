"""A model folder with no weights: a small tokenizer and a chat template, for engines that only follow a script."""

import json
from collections.abc import Sequence
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

CONTROL_TOKENS = ("<|im_start|>", "<|im_end|>", "<|image|>")
MARKUP_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

TEMPLATE = """\
{%- macro body(content) %}
  {%- if content is string %}{{ content }}
  {%- else %}{% for part in content or [] %}{{ part.text if part.type == 'text' else '<|image|>' }}{% endfor %}
  {%- endif %}
{%- endmacro %}
{%- if tools %}
  {{- '<|im_start|>system\\nYou may call these tools:\\n' }}
  {%- for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}
  {{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\\n' }}
  {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}
  {%- if message.role == 'tool' %}<tool_response>{{ body(message.content) }}</tool_response>
  {%- else %}{{ body(message.content) }}
  {%- endif %}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments if call.function.arguments is string else call.function.arguments | tojson }}
    {{- '}</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def write_model_folder(
    folder: Path,
    *,
    template: str = TEMPLATE,
    control_tokens: Sequence[str] = CONTROL_TOKENS,
    markup_tokens: Sequence[str] = MARKUP_TOKENS,
    end_tokens: Sequence[str] = ("<|im_end|>",),
    bos_token: str | None = None,
    context_window: int = 262_144,
) -> Path:
    """Write what `model.name` needs to render and parse. Markup tokens are added but not special, as Qwen's."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    # Any English will do: the merges only have to exist, so that a word can be spelled in more than one way.
    tokenizer.train_from_iterator([json.__doc__, json.dump.__doc__, json.load.__doc__, "hello world\n\n" * 9], trainer)
    tokenizer.add_special_tokens(list(control_tokens))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in markup_tokens])

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    files = {
        "tokenizer_config.json": {"eos_token": end_tokens[0], "bos_token": bos_token},
        "generation_config.json": {"eos_token_id": [tokenizer.token_to_id(token) for token in end_tokens]},
        "config.json": {"max_position_embeddings": context_window},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    return folder
