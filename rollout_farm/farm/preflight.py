"""Checks config, data and compatibility before Ray or a model starts."""

import asyncio
import inspect
import itertools
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.engines.endpoint.client import Endpoint
from rollout_farm.engines.inspection import inspect_server
from rollout_farm.engines.settings import Model
from rollout_farm.errors import ConfigError, describe
from rollout_farm.farm.overlap import refuse_overlap, steers_attempts
from rollout_farm.farm.plan import Mode
from rollout_farm.farm.scheduler.placement import UNDECLARED_CPUS, Need
from rollout_farm.harnesses.base import Harness
from rollout_farm.harnesses.chat import Chat
from rollout_farm.programs.base import Agent
from rollout_farm.proxy.answerers import check_kept_ids, check_takes_images, http_session, renderer_for
from rollout_farm.proxy.rewriting import Rules
from rollout_farm.rollout.context import sandbox_spec
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.store.exchange import read_offer
from rollout_farm.store.folder import RunFolder
from rollout_farm.tasksets.answers import contains
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.tasksets.source import iter_listed, none_usable
from rollout_farm.tasksets.task import Refused, Task

_SAMPLE_OF_ENDLESS = 100
_MOST_TASKS = 2_000_000


@dataclass(slots=True)
class Survey:
    """What the checks found."""

    tasks: dict[str, int | None] = field(default_factory=dict)
    """How many of each taskset's can be run; None for no end."""
    refused: dict[str, list[Refused]] = field(default_factory=dict)
    """The others, by taskset."""
    first_tasks: dict[str, bytes] = field(default_factory=dict)
    needs: dict[Need, dict[tuple[str, str], None]] = field(default_factory=dict)
    """Each size of sandbox, with the tasks that ask for it, in order, as taskset and id."""
    sandboxed: set[str] = field(default_factory=set)
    """The tasksets that use sandboxes."""
    has_images: bool = False
    """Whether a prompt has any, or a tool says that it returns them."""
    fingerprint: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def sizes(self) -> dict[Need, str]:
        """Each size of sandbox, with the name of a task that asks for it."""
        firsts = ((need, task) for need, tasks in self.needs.items() for task in itertools.islice(tasks, 1))
        return {need: f"task {task_id!r} of {label!r}" for need, (label, task_id) in firsts}

    def refuse(self, label: str, refused: Refused) -> None:
        """Take back a task that was counted as usable."""
        self.refused[label].append(refused)
        for tasks in self.needs.values():
            tasks.pop((label, refused.id), None)
        if (count := self.tasks[label]) is None:  # More of its kind would follow, unchecked.
            raise ConfigError(f"taskset {label!r}, task {refused.id!r}: {refused.cause}")
        self.tasks[label] = count - 1


def mode_of(config: Config, source: Source) -> Mode:
    """The command that a config is checked for, where none is named."""
    endless = any(taskset.endless and taskset.limit is None for taskset in config.tasksets)
    return "serve" if endless or "serve" in source.values else "eval"


def need_of(spec: SandboxSpec | None, config: Config) -> Need:
    """Of the node that hosts the rollout."""
    if spec is None or config.runtime.is_remote:
        return Need()
    one = Need(spec.cpus or UNDECLARED_CPUS, spec.memory_mb or 0)
    return Need().plus(one, config.program.sandboxes if config.program else 1)


async def survey(
    config: Config,
    folder: Path,
    mode: Mode,
    installs: bool = True,
    tasks: Mapping[str, Sequence[Task]] = {},
    part: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> Survey:
    """`installs` says whether replicas will run on this machine, so that their programs must be here.

    `tasks` has, by taskset, the only ones that will run. Each part of the check runs inside `part`, which is given
    "config", "tasks" or "model". Where that takes the part's error, the other parts are still made.
    """
    found = Survey()
    if not config.tasksets:
        raise ConfigError("the config has no [[tasksets]] section")
    with part("config"):
        Rules(config.rewrites, folder)
    with part("config"):
        check_mode(config, mode, found)
    for taskset in (*config.tasksets, *(config.held_out if mode == "serve" else ())):
        repeats = mode == "serve" and taskset in config.tasksets
        with part("tasks"):
            _survey_tasks(config.of(taskset.label), taskset, repeats, mode, found, tasks.get(taskset.label, ()))
    if mode != "eval":
        with part("tasks"):
            refuse_overlap(config)
    if config.uses_model and config.model:
        with part("model"):
            resumes = mode == "serve" and bool(config.model.base_url and read_offer(RunFolder(config.run.output), 0))
            tool_users, images = _tool_users(config, None), _gets_images(config, None, found)
            await check_model(config.model, "model", installs, found, tool_users, images, resumes)
            if mode != "eval":
                found.warnings += await check_truncation(config, config.model)
    policy = found.fingerprint
    for name, model in config.models.items():
        with part("model"):
            if f"models.{name}" in config.engines:
                tool_users, images = _tool_users(config, name), _gets_images(config, name, found)
                await check_model(model, f"models.{name}", installs, found, tool_users, images)
            if name == config.signals.teacher and found.fingerprint.get("tokenizer") != policy.get("tokenizer"):
                raise ConfigError(f"the teacher {model.name} reads the student's token ids, so it needs its tokenizer")
    found.fingerprint = policy
    return found


async def check_model(
    model: Model,
    where: str,
    installs: bool,
    found: Survey,
    tool_users: str = "",
    images: bool = False,
    resumes: bool = False,
) -> None:
    """`resumes` says that the run has weights of its own, which a running server may therefore hold."""
    try:
        api_key = model.api_key()
        if model.yields_tokens:
            renderer = await asyncio.to_thread(renderer_for, model)
            found.fingerprint = renderer.fingerprint
            if tool_users and not renderer.supports_tools:
                raise ConfigError(
                    f"{tool_users} needs tools, but the chat template of {model.name} does not show them to the "
                    "model, or its way of calling them is unknown; choose another model, chat_template or tool_format"
                )
        async with http_session() as http:
            if not model.yields_tokens:
                await Endpoint(model, api_key, http).probe()
            for url in model.base_url if model.yields_tokens else ():
                server = await inspect_server(url, model, api_key, http)
                found.warnings += server.warnings
                if not resumes:
                    server.refuse_trained(url)
            if images:
                await check_takes_images(model, api_key, http)
        if installs and not model.base_url:
            model.plugin.check_installed()
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from error


async def check_truncation(config: Config, model: Model) -> list[str]:
    samplings = [config.of(taskset.label).sampling for taskset in config.tasksets]
    samplings += [agent.sampling for agent in _agents_of(config, None) if agent.trains]
    async with http_session() as http:
        found = [await check_kept_ids(model, sampling, http) for sampling in dict.fromkeys(samplings) if sampling]
    return list(dict.fromkeys(itertools.chain(*found)))


def check_mode(config: Config, mode: Mode, found: Survey) -> None:
    if config.uses_model and config.model is None:
        raise ConfigError("the config has no [model] section")
    for model in (config.model, config.teacher) if config.teacher else ():
        if model is None or not model.yields_tokens:
            raise ConfigError("signals.teacher needs the 'vllm' or 'local' engine, for the model and for the teacher")
    if mode == "eval":
        return
    if not (config.uses_model and config.model and config.model.yields_tokens):
        raise ConfigError(f"`{mode}` needs tokens, which only the 'vllm' and 'local' engines give; use `eval` for text")
    if mode == "serve":
        refuse_policy_as_judge(config, "so it would be the policy that is being trained")
    warnings: list[str] = []
    for label, own in ((taskset.label, config.of(taskset.label)) for taskset in config.tasksets):
        if own.run.group_size == 1:
            size = "run.group_size" if config.run.group_size == 1 else f"the group_size of {label!r}"
            if config.serve.drop_equal_rewards:
                raise ConfigError(f"serve.drop_equal_rewards would drop every group, as {size} is 1")
            if own.advantages.estimator != "rae":
                warnings.append(f"{size} is 1, so a rollout has nothing to be compared with")
        warnings += own.sampling.warnings if own.sampling else ()
    found.warnings += dict.fromkeys(warnings)
    _check_named_reward(config)


def _check_named_reward(config: Config) -> None:
    # A program names its rewards only as it runs.
    has_program = config.program or any(taskset.own_program for taskset in config.tasksets)
    if isinstance(name := config.serve.drop_equal_rewards, str) and not has_program:
        known = [hook.name for taskset in config.tasksets for hook in Hooks(taskset).of("reward")]
        known += [judge.label for judge in config.judges if judge.weight]
        if name not in known:
            names = ", ".join(map(repr, dict.fromkeys(known))) or "there are none"
            raise ConfigError(f"serve.drop_equal_rewards is {name!r}; give true, false or a reward's name ({names})")


def refuse_policy_as_judge(config: Config, harm: str) -> None:
    why = f"{harm}; add a [models.NAME] section, and set"
    for judge in config.judges:
        if None in judge.model_names():
            raise ConfigError(f'the judge {judge.label!r} names no model, {why} its models = ["NAME"]')
    agent = config.program.agents.get("judge") if config.program else None
    if agent and agent.model is None and not agent.trains:
        raise ConfigError(f'program.judge names no model, {why} program.judge.model = "NAME"')


def _agents_of(config: Config, model: str | None) -> list[Agent]:
    return [
        agent for agent in (config.program.agents.values() if config.program else [Agent()]) if agent.model == model
    ]


def _harnesses_of(config: Config, model: str | None) -> list[Harness]:
    agents, shared = _agents_of(config, model), config.harnesses_in_use
    return [harness for agent in agents for harness in ([agent.harness] if agent.harness else shared)]


def _gets_images(config: Config, model: str | None, found: Survey) -> bool:
    solver = config.program.agents.get("solver") if config.program else Agent()
    harnesses = (harness for own in config.per_taskset.values() for harness in _solvers_harnesses(own))
    solves = solver is not None and solver.model == model and any(harness.uses_model for harness in harnesses)
    return (solves and found.has_images) or any(harness.shows_images for harness in _harnesses_of(config, model))


def _tool_users(config: Config, model: str | None) -> str:
    users = [f"the harness {harness.label!r}" for harness in _harnesses_of(config, model) if harness.declares_tools]
    if any(agent.harness is None for agent in _agents_of(config, model)):
        tasksets = (*config.tasksets, *config.held_out)
        users += [f"the taskset {taskset.label!r}" for taskset in tasksets if Hooks(taskset).has_tools]
    return next(iter(users), "")


def check_tasks(config: Config, taskset: Taskset, tasks: Sequence[Task]) -> Survey:
    """Tasks that a trainer asks for, checked as those of the config are."""
    _survey_tasks(config.of(taskset.label), taskset, True, "serve", found := Survey(), tasks)
    return found


def _survey_tasks(
    config: Config, taskset: Taskset, repeats: bool, mode: Mode, found: Survey, given: Sequence[Task] = ()
) -> None:
    hooks, label = Hooks(taskset), taskset.label
    endless = taskset.endless and taskset.limit is None and not given
    if endless and not repeats:
        raise ConfigError(f"taskset {label!r} is endless; give it a limit")
    if taskset.drives_model and (config.program or [harness.id for harness in config.harnesses] != ["chat"]):
        raise ConfigError(f"taskset {label!r} runs its own loop, so it takes no [[harnesses]] and no [program]")
    judges = config.judges_of(label)
    if mode != "eval" and not (hooks.has_rewards or config.program or any(judge.weight for judge in judges)):
        raise ConfigError(f"taskset {label!r} has no @reward method or judge, so nothing to train on; use `eval`")
    if mode != "eval" and any(hook.function is contains for hook in hooks.of("reward")):
        found.warnings.append(f"the reward 'contains' of {label!r} passes a list of guesses, which training will find")
    scores_singly = hooks.has_rewards or any(judge.weight and not judge.ranks_groups for judge in judges)
    if config.program and config.program.needs_scores and not scores_singly:
        raise ConfigError(f"{config.program.id} goes by rewards, but taskset {label!r} has no @reward method or judge")
    for judge in judges:
        if judge.label in (hook.name for hook in hooks.of("reward")):
            raise ConfigError(f"the judge {judge.label!r} has the name of a reward of {label!r}; give it another")
        if judge.ranks_groups and config.run.group_size == 1:
            raise ConfigError(f"the judge {judge.label!r} compares the rollouts of a group, but run.group_size is 1")
    for harness in (*config.harnesses, *config.agents_harnesses):
        try:
            harness.check(config.runtime, hooks.has_tools)
        except ConfigError as error:
            raise ConfigError(f"taskset {label!r} cannot run under {harness.label!r}: {error}") from error

    branches = mode != "eval" and config.tree.turns and label in (each.label for each in config.tasksets)
    if branches and config.run.group_size < config.tree.endings:
        raise ConfigError(
            f"a tree that goes {config.tree.width} ways at the turns {list(config.tree.turns)} has "
            f"{config.tree.endings} endings, but the group_size of {label!r} is {config.run.group_size}; "
            "raise that, or name fewer turns"
        )

    count, text_only = 0, [harness for harness in _solvers_harnesses(config) if not harness.takes_history]
    returned = (inspect.signature(hook.function).return_annotation for hook in hooks.of("tool"))
    found.has_images |= any(re.search(r"\bImage\b", str(annotation)) for annotation in returned)
    shell_less = _chat_without_tools(config, taskset, hooks)
    tries_replies = _tries_replies_in_sandbox(config, taskset, hooks)
    may_be_empty = repeats and config.serve.tasks == "requested"  # The trainer may bring all the tasks.
    tasks = given or iter_listed(taskset, config.run.seed, may_be_empty, any_order=True)
    refused = found.refused.setdefault(label, [])
    usual_needs: list[tuple[Need, bool]] = []  # Of the tasks that describe no sandbox of their own.
    for count, task in enumerate(itertools.islice(tasks, _SAMPLE_OF_ENDLESS if endless else None), 1):
        if count > _MOST_TASKS and taskset.limit is None:
            raise ConfigError(f"taskset {label!r} has over {_MOST_TASKS:,} tasks; give it a limit, or mark it endless")
        if isinstance(task, Refused):
            refused.append(task)
            continue
        for harness in config.harnesses if branches else ():
            from rollout_farm.rollout.resuming import why_not_replayable  # It loads all that a rollout needs.

            if reason := why_not_replayable(task, taskset, harness, config.program):
                raise ConfigError(
                    f"[tree] replays turns, but {reason}; give it tree = {{ turns = [] }} in [tasksets.run]"
                )
        try:
            if text_only and (more := _beyond_text(taskset, task)):
                raise ConfigError(f"{text_only[0].label!r} takes its task as one text, but {more}; use chat or bash")
            if shell_less and (task.needs_shell or ((task.sandbox or hooks.needs_sandbox) and not tries_replies)):
                raise ConfigError(
                    f"it is done in a sandbox, which the harness {shell_less.label!r} gives the model no way to use; "
                    'add a [[harnesses]] section with id = "bash", or an agent'
                )
            for judge in judges:
                judge.check(task)
            for further in taskset.further_sandboxes(task):
                config.runtime.resolve(further)
            if task.sandbox or not (needs := usual_needs):
                specs = [sandbox_spec(task, hooks, each, config.runtime, config.program) for each in config.harnesses]
                needs = [(need_of(spec, config), spec is not None) for spec in specs]
                usual_needs = usual_needs if task.sandbox else needs
            if label not in found.first_tasks:
                found.first_tasks[label] = pickled(task)
        except ConfigError as error:
            if endless:  # More of its kind would follow, unchecked.
                raise ConfigError(f"taskset {label!r}, task {task.id!r}: {error}") from error
            refused.append(Refused(task.id, str(error)))
            continue
        found.has_images |= not isinstance(task.prompt, str) and any(message.images for message in task.prompt)
        for need, sandboxed in needs:
            if sandboxed:
                found.needs.setdefault(need, {})[label, task.id] = None
                found.sandboxed.add(label)
            elif not found.needs.get(need):  # One stands for all that need no sandbox, which may be millions.
                found.needs[need] = {(label, task.id): None}
    if refused and len(refused) == count and not given:
        raise none_usable(label, refused)
    found.tasks[label] = None if endless else count - len(refused)


def _solvers_harnesses(config: Config) -> Sequence[Harness]:
    """Those that surely get the tasks. A program with no agent called "solver" may give them to nobody."""
    solver = config.program.agents.get("solver") if config.program else Agent()
    return () if solver is None else [solver.harness] if solver.harness else config.harnesses


def _chat_without_tools(config: Config, taskset: Taskset, hooks: Hooks) -> Harness | None:
    chats = (harness for harness in _solvers_harnesses(config) if type(harness) is Chat)
    return None if hooks.has_tools or taskset.drives_model else next(chats, None)


def _tries_replies_in_sandbox(config: Config, taskset: Taskset, hooks: Hooks) -> bool:
    """Whether something that sees the agent's reply may use the sandbox, as a reward does that runs the code in it."""
    wanted = {name for hook in hooks.named.values() for name in hook.wants}
    sees_all = config.program is not None or steers_attempts(taskset) or "attempt" in wanted
    return sees_all or {"trace", "sandbox"} <= wanted


def _beyond_text(taskset: Taskset, task: Task) -> str:
    if taskset.converses(task):
        return "the environment holds a conversation with it"
    if not isinstance(task.prompt, str) and any(message.role != "user" or message.images for message in task.prompt):
        return "the prompt has images, or turns that are not the user's"
    return ""


def pickled(task: Task) -> bytes:
    try:
        return pickle.dumps(task)
    except Exception as error:
        raise ConfigError(f"the task {task.id!r} cannot be sent to a worker: {describe(error)}") from error
