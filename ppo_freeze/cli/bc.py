"""Clones demonstrations into a base policy: Encoder_0 and BCModel_0.

No env is needed. Given one, it checks the sizes and reports the clone's return.
"""

from pathlib import Path
from typing import Any

from ppo_freeze.bc.config import Cloning
from ppo_freeze.cli.evaluate import score
from ppo_freeze.cli.scene import scene_of
from ppo_freeze.cli.task import Task
from ppo_freeze.console import Console
from ppo_freeze.errors import UsageError
from ppo_freeze.imports import quietly
from ppo_freeze.optim.rate import AtLearningRate
from ppo_freeze.options import fields_of

GROUPS = [Cloning, Task]


def run(flags: dict[str, Any]) -> None:
    task = {name: x for name, x in flags.items() if name in fields_of([Task])}
    if task and "env" not in task:
        raise UsageError(f"`{next(iter(task))}` needs `env`")
    options = Cloning.pick(flags)
    with quietly():
        from ppo_freeze.bc.clone import Cloner
        from ppo_freeze.ppo.typed import typed_value
        from ppo_freeze.report.curve import write_curve
        from ppo_freeze.sim.load import made_from
        from ppo_freeze.store.run_folder import RunFolder, check_unused

    for name in flags.keys() & {"encoder_sizes", "activation"} if options.init_from else ():
        raise UsageError(f"`{name}` can't be chosen with `init_from`, whose network is kept")
    optimizer = typed_value(fields_of([Cloning])["optimizer"], options.optimizer)
    if "learning_rate" in flags and not isinstance(optimizer, AtLearningRate | None):
        raise UsageError("`learning_rate` can't be chosen, since `optimizer` has a rate of its own")
    out, console = Path(options.out or "").expanduser(), Console()
    check_unused(out)
    cloner = Cloner(options, optimizer)
    scene = scene_of(cloner.policy(), task) if task else None
    with RunFolder(out, new=True) as folder:
        folder.write_config({name: x for name, x in vars(options).items() if name != "out"} | task)
        summary = cloner.fit(console, folder.log)
        saved = cloner.policy(made_from(scene.env) if scene else {})
        folder.save(summary["gradient_steps"], saved)
        folder.write_summary(summary)
        write_curve(out)
    facts = score(scene._replace(policy=saved.weights.policy)) if scene else {}
    console.facts(facts | {"saved": f"{out}, for train --base"})
