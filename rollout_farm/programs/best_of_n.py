"""Several tries at once, of which the best stands for the rollout."""

from pydantic import PositiveInt

from rollout_farm.errors import ConfigError
from rollout_farm.programs.base import Agent, Player, Program, Team


class BestOfN(Program):
    """Each try keeps its own reward, and is compared with every other try in the group."""

    n: PositiveInt = 4
    """This many solvers do the task at once, each in its own sandbox."""
    solver: Agent = Agent()
    """Each of the solvers is such an agent."""

    needs_scores = True

    @property
    def sandboxes(self) -> int:
        return self.n

    async def run(self, team: Team) -> None:
        tries = await team.at_once(*(self._try(team, number) for number in range(1, self.n + 1)))
        team.lead, _ = max(tries, key=lambda tried: tried[1])

    async def _try(self, team: Team, number: int) -> tuple[Player, float]:
        solver = await team.solver(f"solver#{number}", self.solver)
        await solver.solve()
        if (reward := await solver.score()) is None:
            raise ConfigError("best-of-n needs a reward or a judge to choose by")
        return solver, reward
