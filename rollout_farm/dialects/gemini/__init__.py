"""Google's `generateContent`, which Gemini CLI speaks."""

import msgspec

from rollout_farm.dialects.gemini.contents import NAME
from rollout_farm.dialects.gemini.reply import GeminiStream, gemini_error, whole_response
from rollout_farm.dialects.gemini.request import Parser
from rollout_farm.dialects.gemini.upstream import GeminiUpstream

__all__ = ["Gemini"]

# A model's name may hold slashes and colons.
_MODEL = "/{version:v1|v1beta|v1alpha}/models/{model:.+}"


class Gemini(Parser):
    name = NAME
    route = _MODEL + ":{method:generateContent|streamGenerateContent}"
    count_route = _MODEL + ":countTokens"
    id_prefix = "gen"
    stream = GeminiStream
    upstream = GeminiUpstream
    write_reply = staticmethod(whole_response)
    write_error = staticmethod(gemini_error)

    def count_body(self, tokens: int) -> bytes:
        return msgspec.json.encode({"totalTokens": tokens})
