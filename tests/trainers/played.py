"""Runs with known tokens, and a stand-in for the driver's side of the exchange."""

import base64
import io
import threading
from array import array
from contextlib import contextmanager

from rollout_farm.store.exchange import read_offer
from rollout_farm.store.manifest import write_manifest, write_summary
from rollout_farm.store.samples import write_shard
from rollout_farm.store.signals import Signals
from rollout_farm.store.steps import plan_step
from rollout_farm.trace.messages import Image, Message
from rollout_farm.trace.trace import Trace
from tests.store.runs import RunBuilder, identity, one_turn, reply, say, three_branches


def with_image(expanded=(9, 9, 9), placeholder=9, side=4):
    """A question about a red square, whose one `placeholder` the engine has `expanded`."""
    from PIL import Image as Pillow

    Pillow.new("RGB", (side, side), "red").save(file := io.BytesIO(), "PNG")
    image, trace = Image(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"), Trace("", stop="done")
    asked = say(trace, None, "user", [*expanded, 10], Message("user", (image,)))
    trace.nodes[asked].tokens.unexpanded = array("i", [1, placeholder, 10, 2])
    reply(trace, asked, [20, 21])
    return trace


class Farm(RunBuilder):
    def __init__(self, folder, ranks=1, group_size=2, groups_per_step=1, steps=None, command="serve", **sections):
        super().__init__(folder)
        self.ranks, self.steps, self.offers = ranks, 0, []
        config = {
            "model": {"name": "tiny"},
            "sampling": {"temperature": 0.5},
            "run": {"group_size": group_size},
            "shards": {"ranks": ranks, "groups_per_step": groups_per_step},
            "serve": {"steps": steps},
        }
        write_manifest(folder, {"command": command, "config": config | sections})

    def group(self, name, members):
        """`members` are (trace, reward). One without a trace has failed."""
        return [
            self.store(identity(f"{name}-{at}", group=name), trace, reward, "scored" if trace else "failed")
            for at, (trace, reward) in enumerate(members)
        ]

    def step(self, *groups, signals=None):
        from rollout_farm.scoring.advantages import Advantages

        groups = groups or [[(one_turn(2 + self.steps), 1.0), (one_turn(1), 0.0)]]
        stored = [self.group(f"g{self.steps}_{at}", members) for at, members in enumerate(groups)]
        scored = [list(zip(group, Advantages().compute(group), strict=True)) for group in stored]
        plan = plan_step(self.steps, scored, self.ranks)
        self.journal.append(planned=(plan,))
        for rank in range(self.ranks):
            write_shard(self.folder, plan, rank, {}, signals or Signals())
        self.journal.append(steps=(self.steps,))
        self.steps += 1

    def branching_step(self):
        """A group of four: a rollout of three branches scores 1, two plain ones score 0, and one has failed."""
        self.step([(three_branches(), 1.0), (one_turn(2), 0.0), (None, None), (one_turn(3), 0.0)])

    def end(self, state="finished"):
        write_summary(self.folder, {"state": state})

    @contextmanager
    def answering(self, answer=lambda offer: {"version": offer.version}):
        done = threading.Event()

        def serve():
            while not done.wait(0.01):
                if offer := read_offer(self.folder, len(self.offers)):
                    self.offers.append(offer)
                    self.journal.append(note={"offer": len(self.offers) - 1, **answer(offer)})

        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
