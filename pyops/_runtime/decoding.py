"""The host's loop over a request's steps: queue each, then read one that may be a few behind it."""

from collections import deque
from collections.abc import Iterator
from itertools import count

import numpy as np
from torch import Tensor, nn

from pyops._runtime.cache import CachePlan
from pyops._runtime.device import Download
from pyops._runtime.request import Task
from pyops._runtime.runner import Forward, ModelRunner
from pyops._runtime.sampling import NO_TOKEN, draw_uniform

_STEPS_AHEAD = 2  # how many are queued behind the one that the host waits for, when they come from graphs


def decode(
    model: nn.Module,
    forward: Forward,
    runner: ModelRunner,
    plan: CachePlan,
    tasks: list[Task],
    logits: Tensor,
    default_seed: int,
) -> Iterator[dict[int, int]]:
    """Each step's new ids, by task, from the `logits` that follow the prompts.

    A sequence leaves the batch when its stop id is read. The steps already queued for it are dropped unseen, and stay
    within its pages, which are planned for all of `max_new_tokens`.
    """
    lengths = np.array([len(task.prompt) for task in tasks], np.int32)
    limits = np.array([task.max_new_tokens for task in tasks])  # 0 once a sequence has stopped
    draws = np.zeros((limits.max(), len(tasks)))
    for column, task in zip(draws.T, tasks, strict=True):
        seed = default_seed if task.seed is None else task.seed
        column[: task.max_new_tokens] = draw_uniform(seed, task.stream, task.max_new_tokens)

    with runner.working():
        first = runner.start(plan, logits, [task.sampling for task in tasks], draws[0])
    queued: deque[tuple[list[int], Download]] = deque([(list(range(len(tasks))), first)])
    lag = _STEPS_AHEAD if runner.setup.is_graphed else 0
    for place in count():
        for step in range(place + len(queued), min(place + lag + 1, limits.max())):
            live = (step < limits).nonzero()[0].astype(np.int32)
            with runner.working():
                tokens = runner.advance(model, forward, plan, live, lengths[live] + (step - 1), draws[step, live])
            queued.append((live.tolist(), tokens))
        if place >= limits.max():
            return

        sequences, tokens = queued.popleft()
        new = {each: token_id for each, token_id in zip(sequences, tokens.wait(), strict=True) if limits[each]}
        for sequence, token_id in new.items():
            if token_id == NO_TOKEN:
                raise FloatingPointError(
                    f"the logits for new token {place} of prompt {tasks[sequence].place} are not finite: "
                    f"the weights hold NaN, or the activations overflow {plan.shape.spec.model_dtype}"
                )
            if token_id in tasks[sequence].stop_ids:
                limits[sequence] = 0
        yield new
