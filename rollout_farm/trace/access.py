"""How an open trace is reached."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ModelAccess:
    """One agent's way to its model, through the proxy. The key dies with the attempt."""

    url: str
    """The proxy's URL, without "/v1", as seen from the node. `Sandbox.expose` gives the URL inside a sandbox."""
    key: str = field(repr=False)
    """The API key to send."""
    name: str
    """The model name to ask for. Once it has been used, a call under any other name is a side call."""
    context_window: int | None
    """The most tokens in a prompt and its reply. It is None for a hosted API whose window is not in the config."""
    max_tokens: int | None
    """The most tokens that the run allows in one reply."""
    dialect: str = "chat"
    """The API format that reaches the model without translation. Any other works too."""
