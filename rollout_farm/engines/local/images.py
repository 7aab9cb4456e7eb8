"""Turns an image into the tokens that replace its placeholder, and into their embeddings."""

import base64
import io
from collections import OrderedDict
from dataclasses import dataclass

import PIL.Image
import torch
import transformers
import xxhash

from rollout_farm.engines import wire
from rollout_farm.engines.local.network import Network
from rollout_farm.errors import ApiError

MAX_PIXELS = 50_000_000
_REMEMBERED = 32
"""Every turn of a rollout brings its earlier images again."""
_PLAIN_INPUTS = {"pixel_values", "pixel_attention_mask", "image_sizes"}
"""Any other input tells of special positions or masks for image tokens."""


@dataclass(frozen=True, slots=True)
class EncodedImage:
    ids: list[int]
    embeddings: torch.Tensor
    """One for each image token among `ids`."""


class Images:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._processor = transformers.AutoProcessor.from_pretrained(network.name)
        self.placeholder: int = network.model.config.image_token_id
        self._pictures: OrderedDict[bytes, EncodedImage] = OrderedDict()

    def expand(
        self, ids: list[int], urls: list[str]
    ) -> tuple[list[int], list[wire.Placeholder], dict[int, torch.Tensor]]:
        """The ids with images expanded, where each image lies, and the embedding at each image token's position."""
        if (found := ids.count(self.placeholder)) != len(urls):
            raise ApiError("invalid", f"{len(urls)} images came with {found} placeholders")
        expanded: list[int] = []
        embeddings: dict[int, torch.Tensor] = {}
        spans, remaining = [], iter(urls)
        for token in ids:
            if token != self.placeholder:
                expanded.append(token)
                continue
            picture = self._encoded_image(next(remaining))
            places = [at for at, each in enumerate(picture.ids, len(expanded)) if each == self.placeholder]
            embeddings |= dict(zip(places, picture.embeddings, strict=True))
            spans.append(wire.Placeholder(len(expanded), len(picture.ids)))
            expanded += picture.ids
        return expanded, spans, embeddings

    def forget(self) -> None:
        self._pictures.clear()

    def _encoded_image(self, url: str) -> EncodedImage:
        key = xxhash.xxh3_128_digest(url.encode())
        self._pictures[key] = picture = self._pictures.pop(key, None) or self._encode(_decode(url))
        if len(self._pictures) > _REMEMBERED:
            self._pictures.popitem(last=False)
        return picture

    def _encode(self, image: PIL.Image.Image) -> EncodedImage:
        # The placeholder is expanded alone, so that the tokens around it are never tokenised again.
        text = self._processor.tokenizer.convert_ids_to_tokens(self.placeholder)
        inputs = dict(self._processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt"))
        ids = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        if inputs.keys() - _PLAIN_INPUTS:
            raise ApiError("invalid", f"the 'local' engine cannot give images to {self._network.name}; use 'vllm'")
        model = self._network.model
        inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
        features = model.get_image_features(**inputs, return_dict=True).pooler_output
        return EncodedImage(ids, torch.cat([each.reshape(-1, each.shape[-1]) for each in features]))


def _decode(url: str) -> PIL.Image.Image:
    head, _, data = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise ApiError("invalid", "an image must be a base64 data: URL")
    try:
        image = PIL.Image.open(io.BytesIO(base64.b64decode(data)), formats=["PNG", "JPEG", "GIF", "WEBP", "BMP"])
        if image.width * image.height > MAX_PIXELS:
            raise ApiError("invalid", f"an image of {image.width} by {image.height} is over {MAX_PIXELS} pixels")
        image.load()
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        raise ApiError("invalid", "an image is not a whole PNG, JPEG, GIF, WebP or BMP file") from None
    return image
