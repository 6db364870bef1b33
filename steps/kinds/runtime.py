"""What the steps have in common whose work is done by a runtime outside this process."""

from typing import ClassVar

from tierroute.steps.effects import Effects
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.outcomes import Done
from tierroute.steps.permissions.verdicts import Layers


class RuntimeStep(BaseStep):
    """A step that hands each visit to a runtime. Its `toolbox` has that runtime's own tools too, as `Builtin`s."""

    runtime: ClassVar[str]
    """The name of its package in router/runtimes/."""
    model_calls_tools = True

    def added_prompt_tokens(self, layers: Layers) -> int:
        """For a forecast: what the runtime adds to the step's prompt and tools, as tiktoken counts."""
        return 0

    async def perform(self, effects: Effects) -> Done:
        assert self.output_type is not None
        return Done(self.output_type.output(await effects.run_in_runtime(), self.name))
