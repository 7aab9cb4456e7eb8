from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.farm.preflight import survey


async def checked_under_a_command(taskset, folder, **sections):
    """The checks before a run, for an installed agent. Its model is looked at last, and is refused."""
    values = {
        "tasksets": [taskset],
        "harnesses": [{"id": "command", "command": "true", "mcp": True}],
        "model": {"name": "m", "engine": "endpoint", "base_url": "http://127.0.0.1:1", "api_key_env": "NO_SUCH_KEY"},
        "runtime": {"id": "subprocess"},
        "run": {"output": "out"},
    }
    await survey(Config.load(Source(values | sections, folder)), folder, "eval")
